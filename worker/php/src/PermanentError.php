<?php

declare(strict_types=1);

namespace Shiftboss;

/** Buries the job without a retry. Subclasses have the same effect. */
class PermanentError extends \RuntimeException
{
}
