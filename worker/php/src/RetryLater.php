<?php

declare(strict_types=1);

namespace Shiftboss;

/** Fails the attempt, and schedules the retry after `$delay` instead of the backoff. */
class RetryLater extends \RuntimeException
{
    public function __construct(public readonly int|float|string $delay, string $message = '')
    {
        Time::parseDuration('delay', $delay);
        parent::__construct($message ?: "to be retried in $delay");
    }
}
