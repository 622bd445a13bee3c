<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * A job as a class. Its constructor's parameters are its payload, and `handle()` runs it.
 *
 * It may declare the settings `$queue`, `$tries`, `$backoff`, `$timeout`, `$atMostOnce`, `$limit`,
 * `$cost`, `$onDisconnect`, `$permanentErrors`, `$delay` and `$priority` as properties. If it has
 * `failed(\Throwable $error)`, that method runs as a separate job after this job is buried.
 */
abstract class Job
{
    /** The handler name. It defaults to the class name. */
    public const NAME = null;

    private Attempt $shiftbossAttempt;

    /** Returns the current attempt: the job's id, log, progress and follow-up jobs. */
    final protected function attempt(): Attempt
    {
        return $this->shiftbossAttempt;
    }

    /** @internal */
    final public function setShiftbossAttempt(Attempt $attempt): static
    {
        $this->shiftbossAttempt = $attempt;
        return $this;
    }
}
