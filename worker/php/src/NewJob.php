<?php

declare(strict_types=1);

namespace Shiftboss;

/** A handler's name, a payload, and the flags of `shiftboss dispatch`. A numeric duration is seconds. */
final class NewJob
{
    public readonly string $handler;
    public readonly mixed $payload;

    /** @var array<string, mixed> */
    public readonly array $options;

    /** @internal The payload as JSON. */
    public readonly string $json;

    /**
     * @internal
     * @var array<string, mixed> The options as protocol values.
     */
    public readonly array $fields;

    /**
     * @param Job|string $job A job object, which contains its payload, or a handler name.
     * @param int|float|string|\DateInterval|list<int|float|string|\DateInterval>|null $backoff
     */
    public function __construct(
        Job|string $job,
        mixed $payload = [],
        ?string $queue = null,
        ?int $priority = null,
        int|float|string|\DateInterval|null $delay = null,
        string|\DateTimeInterface|null $at = null,
        int|float|string|\DateInterval|\DateTimeInterface|null $expires = null,
        ?int $maxAttempts = null,
        int|float|string|\DateInterval|null $timeout = null,
        int|float|string|\DateInterval|array|null $backoff = null,
        ?string $idempotencyKey = null,
        ?string $uniqueKey = null,
        ?string $key = null,
        ?int $cost = null,
    ) {
        if ($at !== null && $delay !== null && Time::parseDuration('delay', $delay) > 0) {
            throw new \InvalidArgumentException('give `at` or `delay`, not both');
        }
        $isTime = $expires instanceof \DateTimeInterface || (is_string($expires) && preg_match('/^\d{4}-/', $expires));
        $options = array_filter([
            'queue' => $queue,
            'priority' => $priority,
            'delay' => $delay,
            'timeout' => $timeout,
            'backoff' => $backoff,
            'key' => $key,
            'cost' => $cost,
            'at' => self::formatDateTime($at),
            $isTime ? 'expires_at' : 'expires' => self::formatDateTime($expires),
            'max_attempts' => $maxAttempts,
            'idempotency_key' => $idempotencyKey,
            'unique_key' => $uniqueKey,
        ], static fn (mixed $value): bool => $value !== null);
        if ($job instanceof Job) {
            $class = JobClass::fromName($job::class);
            $options += $class->settings->getJobOptions($job);
            [$job, $payload] = [$class->name, $class->extractPayload($job)];
        }
        if ($at !== null) {
            unset($options['delay']);
        }
        $this->handler = Options::parseName('handler', $job);
        $this->payload = $payload === [] ? new \stdClass() : Json::convertValue('the payload', $payload);
        $this->json = Json::encodeConvertedValue('the payload', $this->payload);
        $this->options = $options;
        $this->fields = Options::parseFields($options);
    }

    /**
     * @internal
     * @return array<string, mixed> The job's protocol and API representation.
     */
    public function asMessage(): array
    {
        return ['handler' => $this->handler, 'payload' => $this->payload] + $this->fields;
    }

    private static function formatDateTime(mixed $value): mixed
    {
        return $value instanceof \DateTimeInterface ? $value->format('Y-m-d\TH:i:s.uP') : $value;
    }
}
