<?php

declare(strict_types=1);

namespace Shiftboss;

/** Requeues the job after `$delay`. The attempt does not count toward `max_attempts`. */
final class Snooze extends \Exception
{
    public function __construct(public readonly int|float|string $delay)
    {
        Time::parseDuration('delay', $delay);
        parent::__construct("snoozed for $delay");
    }
}
