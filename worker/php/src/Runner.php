<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * The worker's job loop. After each job it restores the process state, or exits so that the
 * supervisor replaces the process.
 *
 * @internal
 */
final class Runner
{
    private const PRELOADED_CLASSES = [
        Responses::class, Attempt::class, Connections::class, Json::class, NewJob::class, Options::class, Time::class,
    ];

    private readonly Channel $channel;
    private readonly \Closure $sendMessage;
    private readonly ProcessState $processState;
    private readonly Connections $connections;

    /** Set when this process must exit instead of running another job. */
    private ?string $restartReason = null;

    /**
     * @param array<string, \Closure(Attempt): mixed> $handlers
     * @param array<string, array<string, mixed>> $settings
     */
    public function __construct(private readonly array $handlers, private readonly array $settings)
    {
        // Loaded before the state snapshot, so that any later include is the application's.
        array_map('class_exists', self::PRELOADED_CLASSES);
        $this->channel = new Channel();
        $this->sendMessage = $this->channel->sendMessage(...);
        $this->processState = new ProcessState();
        $this->connections = new Connections($handlers);
    }

    public function runJobs(): void
    {
        $channel = $this->channel;
        $channel->sendMessage([
            'type' => 'ready',
            'protocol' => 1,
            'pid' => getmypid(),
            'handlers' => (object) array_map(static fn (array $fields): object => (object) $fields, $this->settings),
            'clock' => intdiv(hrtime(true), 1000),
        ]);
        while (($message = $channel->readMessage()) !== null) {
            if ($message['type'] !== 'job') {
                continue;
            }
            // The clock must be read after the previous response is written: the supervisor relies
            // on that order to determine which jobs can no longer start.
            if (intdiv(hrtime(true), 1000) > ($message['start_by'] ?? PHP_INT_MAX)) {
                $response = Responses::encodeSkip($message['seq']);
            } elseif (isset($message['payload_error'])) {
                $response = Responses::encodeInvalidPayload($message['seq'], $message['payload_error']);
            } else {
                $response = $this->runJob($message);
            }
            unset($message);
            if ($this->processState->isLowOnMemory()) {
                $this->restartReason ??= 'jobs have retained more than half of memory_limit';
            }
            if ($this->restartReason !== null) {
                file_put_contents('php://stderr', "the worker is restarting: $this->restartReason\n");
                $skipResponses = array_map(Responses::encodeSkip(...), $channel->drainPipelinedJobs());
                $channel->writeLines($response . implode($skipResponses));
                exit(1);
            }
            $channel->writeLines($response);
        }
    }

    /**
     * Returns the encoded response.
     *
     * @param array<string, mixed> $message
     */
    private function runJob(array $message): string
    {
        ['seq' => $seq, 'handler' => $name] = $message;
        $attempt = new Attempt($message, $this->sendMessage);
        $result = $error = null;
        $startTime = hrtime(true);
        try {
            $result = $this->handlers[$name]($attempt);
            if ($result instanceof \Generator) {
                // A generator's body runs only when it is iterated.
                $result = [...$result];
            }
        } catch (\Throwable $error) {
            if (Connections::isDisconnectError($error)) {
                $this->restartReason = 'the server closed a database connection';
            }
        }
        try {
            $this->restartReason = $this->processState->restoreSnapshot($startTime, $error !== null)
                ?? $this->restartReason;
        } catch (\Throwable $cause) {
            $this->restartReason = "the process state cannot be restored ({$cause->getMessage()})";
        }
        $response = $error === null
            ? Responses::encodeDone($seq, $attempt, $result)
            : Responses::encodeFailure($seq, $error, $this->settings[$name]['permanent_errors'] ?? []);
        if ($this->connections->rollBackTransactions($name, $error !== null)) {
            $attempt->log('[the job left a database transaction open; it was rolled back]');
            // A library that wraps the connection still counts the transaction as open.
            $this->restartReason = 'a job left a database transaction open';
        }
        return $response;
    }
}
