<?php

declare(strict_types=1);

namespace Shiftboss;

/** The outputs of a job in a unit test, after the same JSON round trip as in a worker. */
final class Report
{
    /**
     * @param list<string> $logs
     * @param list<NewJob> $dispatched
     * @param array<string, mixed> $artifacts
     */
    private function __construct(
        public readonly mixed $result,
        public readonly mixed $progress,
        public readonly array $logs,
        public readonly array $dispatched,
        public readonly array $artifacts,
    ) {
    }

    /**
     * Runs a job object, or a function with $payload, in this process. Exceptions propagate.
     *
     * @param Job|callable(Attempt): mixed $job
     */
    public static function runInline(
        Job|callable $job,
        mixed $payload = [],
        int $attempt = 1,
        mixed $progress = null,
    ): self {
        $cloneAsJson = static fn (mixed $value): mixed
            => Json::decodeText(Json::encodeUncheckedValue(Json::convertValue('a value', $value)));
        if ($job instanceof Job) {
            $class = JobClass::fromName($job::class);
            $payload = $class->extractPayload($job);
            $job = static fn (Attempt $currentAttempt): mixed
                => $class->buildJob($currentAttempt->payload, $currentAttempt)->handle();
        }
        $logs = [];
        $jobMessage = ['seq' => 1, 'id' => 1, 'queue' => 'default'] + compact('attempt', 'payload', 'progress');
        $currentAttempt = new Attempt($cloneAsJson($jobMessage), static function (array $message) use (&$logs): void {
            if ($message['type'] === 'log') {
                $logs[] = $message['message'];
            }
        });
        $result = $cloneAsJson($job($currentAttempt));
        [$progress, $artifacts] = $cloneAsJson([$currentAttempt->progress, $currentAttempt->artifacts]);
        return new self($result, $progress, $logs, $currentAttempt->followUps, $artifacts);
    }
}
