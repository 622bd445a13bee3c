<?php

declare(strict_types=1);

namespace Shiftboss;

/** The attempt that a handler is running. */
final class Attempt
{
    public readonly int $jobId;

    /** The attempt number, from 1. Interrupted attempts are counted. */
    public readonly int $number;
    public readonly string $queue;
    public readonly mixed $payload;

    /** The last progress that any attempt reported. */
    public mixed $progress;

    /** @var list<NewJob> The jobs that will be enqueued if this one completes. */
    public array $followUps = [];

    /** The id of the job's workflow run, or null. */
    public readonly ?int $workflow;

    /** @var array<string, mixed> The artifacts that are stored if the job completes. */
    public array $artifacts = [];

    /**
     * @internal
     * @param array<string, mixed> $message
     * @param \Closure(array<string, mixed>): void $sendMessage
     */
    public function __construct(private readonly array $message, private readonly \Closure $sendMessage)
    {
        $this->jobId = $message['id'];
        $this->number = $message['attempt'];
        $this->queue = $message['queue'];
        $this->payload = $message['payload'];
        $this->progress = $message['progress'] ?? null;
        $this->workflow = $message['workflow'] ?? null;
    }

    /** Stores $content under $key in the workflow run, only if the job completes. */
    public function saveArtifact(string $key, mixed $content): void
    {
        $content = Json::convertValue("artifact $key", $content);
        Json::encodeConvertedValue("artifact $key", $content);
        $this->artifacts[Options::parseName('key', $key)] = $content;
    }

    /** Appends $line to the attempt's stored output. */
    public function log(string $line): void
    {
        ($this->sendMessage)(['type' => 'log', 'seq' => $this->message['seq'], 'message' => $line]);
    }

    /** Stores $data as the job's progress, which a retry reads from $progress. */
    public function reportProgress(mixed $data): void
    {
        $converted = Json::convertValue('the progress', $data);
        ($this->sendMessage)(['type' => 'progress', 'seq' => $this->message['seq'], 'data' => $converted]);
        $this->progress = $data;
    }

    /** Enqueues a follow-up job, only if this job completes. The arguments are those of NewJob. */
    public function dispatch(Job|string $job, mixed ...$arguments): void
    {
        $this->followUps[] = new NewJob($job, ...$arguments);
    }
}
