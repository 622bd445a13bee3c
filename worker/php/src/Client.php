<?php

declare(strict_types=1);

namespace Shiftboss;

/** An HTTP client of `shiftboss serve`. It does not retry failed requests. */
final class Client
{
    private readonly string $url;
    private readonly string $token;

    public function __construct(
        ?string $url = null,
        #[\SensitiveParameter] ?string $token = null,
        private readonly float $timeout = 30,
    ) {
        $this->url = rtrim($url ?? (string) getenv('SHIFTBOSS_SERVER'), '/');
        $this->token = trim($token ?? (string) getenv('SHIFTBOSS_TOKEN'));
        if (!preg_match('~^https?://~', $this->url) || !preg_match('/^\S+$/D', $this->token)) {
            throw new \InvalidArgumentException('give a URL and a token, or set SHIFTBOSS_SERVER and SHIFTBOSS_TOKEN');
        }
    }

    /** Returns the job's id after the job is committed. The arguments are those of NewJob. */
    public function enqueue(Job|string $job, mixed ...$arguments): int
    {
        return $this->sendRequest('/jobs', (new NewJob($job, ...$arguments))->asMessage())['id'];
    }

    /**
     * Atomically enqueues up to 100,000 $jobs, and returns their ids in order.
     *
     * @param iterable<Job|NewJob> $jobs
     * @return list<int>
     */
    public function enqueueMany(iterable $jobs): array
    {
        $messages = [];
        foreach ($jobs as $job) {
            $messages[] = ($job instanceof Job ? new NewJob($job) : $job)->asMessage();
        }
        return $this->sendRequest('/jobs/bulk', ['jobs' => $messages])['ids'];
    }

    /** @return array<string, mixed> Job $id in the format of `shiftboss inspect --json`. */
    public function job(int|string $id): array
    {
        return $this->sendRequest('/jobs/' . rawurlencode("$id"));
    }

    /** Returns the number of unfinished jobs in $queue. */
    public function size(string $queue = 'default'): int
    {
        [$counts] = $this->sendRequest('/status?queue=' . rawurlencode($queue))['queues'];
        return $counts['pending'] + $counts['delayed'] + $counts['processing'] + $counts['failed'];
    }

    /** @return \Generator<array<string, mixed>> The matching buried jobs, newest first. */
    public function deadLetters(?string $queue = null, ?string $handler = null, ?string $errorType = null): \Generator
    {
        $fields = ['queue' => $queue, 'handler' => $handler, 'error_type' => $errorType, 'limit' => 200];
        do {
            $page = $this->sendRequest('/dlq?' . http_build_query($fields, arg_separator: '&'));
            foreach ($page['items'] as $job) {
                yield $job;
            }
            $fields['cursor'] = $page['cursor'];
        } while ($page['cursor'] !== null);
    }

    /**
     * Requeues the buried jobs in $ids, and returns the number requeued.
     *
     * @param list<int> $ids
     */
    public function retryDeadLetters(array $ids): int
    {
        return $ids ? $this->sendRequest('/dlq/redrive', ['ids' => array_values($ids)])['count'] : 0;
    }

    /**
     * Deletes the buried jobs in $ids, and returns the number deleted.
     *
     * @param list<int> $ids
     */
    public function deleteDeadLetters(array $ids): int
    {
        return $ids ? $this->sendRequest('/dlq/purge', ['ids' => array_values($ids)])['count'] : 0;
    }

    /**
     * @param array<string, mixed>|null $body
     * @return array<string, mixed>
     */
    private function sendRequest(string $path, ?array $body = null): array
    {
        $context = stream_context_create(['http' => [
            'method' => $body === null ? 'GET' : 'POST',
            'header' => ["Authorization: Bearer $this->token", 'Content-Type: application/json'],
            'content' => $body === null ? '' : Json::encodeUncheckedValue($body),
            'timeout' => $this->timeout,
            'follow_location' => false,
            'ignore_errors' => true,
        ]]);
        $stream = @fopen("$this->url/v1$path", 'r', context: $context)
            ?: throw new ApiError(error_get_last()['message'] ?? "no response from $this->url");
        $statusLine = stream_get_meta_data($stream)['wrapper_data'][0];
        $text = (string) stream_get_contents($stream);
        $status = (int) explode(' ', $statusLine)[1];
        if ($status >= 300) {
            throw new ApiError(json_decode($text, true)['detail'] ?? $statusLine, $status);
        }
        return Json::decodeText($text);
    }
}
