<?php

declare(strict_types=1);

namespace Shiftboss;

/** A payload that does not match the parameters of its job's constructor. */
final class InvalidPayload extends PermanentError
{
}
