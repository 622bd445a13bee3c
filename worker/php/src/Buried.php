<?php

declare(strict_types=1);

namespace Shiftboss;

/** The argument of `failed()`: the error that buried the job, possibly in another process. */
final class Buried extends \RuntimeException
{
    /** @param string $type The class of the last exception, or a cause such as `timeout`. */
    public function __construct(
        public readonly int $jobId,
        public readonly string $type,
        string $message,
        public readonly ?string $originalTrace,
    ) {
        parent::__construct($message);
    }
}
