<?php

declare(strict_types=1);

namespace Shiftboss;

/** A failed request. The exception code is the HTTP status, or 0 if there was no response. */
final class ApiError extends \RuntimeException
{
}
