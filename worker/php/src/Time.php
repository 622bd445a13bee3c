<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * Parses durations and times, in the formats that `shiftboss dispatch` accepts.
 *
 * @internal
 */
final class Time
{
    private const MAX_SECONDS = 100 * 365 * 86400;

    /** 9999-12-30T00:00:00Z. */
    private const MAX_TIMESTAMP = 253402128000;

    /** Each unit's spellings and its length in seconds, in the required order. */
    private const UNITS = [
        'weeks?|wks?|w' => 604800,
        'days?|d' => 86400,
        'hours?|hrs?|h' => 3600,
        'minutes?|mins?|m' => 60,
        'seconds?|secs?|s' => 1,
        'milliseconds?|millis?|msecs?|ms' => 1e-3,
        'microseconds?|micros?|(?:u|µ)(?:secs?|s)' => 1e-6,
        'nanoseconds?|nanos?|nsecs?|ns' => 1e-9,
    ];
    private const AMOUNT = '(\d+(?:[.,]\d{1,9})?)';
    private const TIME_FORMAT = '/^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(:\d\d(?:\.\d{1,9})?)?'
        . '(Z|[+-]\d\d(?::?\d\d)?)?)?(?:\[([^\]]+)\])?$/iD';

    /** Returns $value in seconds. $name identifies the parameter in error messages. */
    public static function parseDuration(string $name, mixed $value): int|float
    {
        if ($value instanceof \DateInterval) {
            // Years and months have no fixed length, so they count from now.
            $now = new \DateTimeImmutable('now', new \DateTimeZone('UTC'));
            $end = $now->add($value);
            $value = $end->getTimestamp() - $now->getTimestamp() + ($end->format('u') - $now->format('u')) / 1000000;
        }
        $seconds = is_string($value) ? self::parseDurationText($value) : $value;
        if (!is_int($seconds) && !is_float($seconds)) {
            throw Options::createError($name, $value, 'is not a duration; write it like 90, 500ms, 1h30m or 2d');
        }
        if (!($seconds >= 0 && $seconds <= self::MAX_SECONDS)) {
            throw Options::createError($name, $value, 'is not between 0 and 100 years');
        }
        return $seconds;
    }

    /** Returns $value as RFC 3339 in UTC. Text without a zone is in PHP's default time zone. */
    public static function formatTime(string $name, mixed $value): string
    {
        $time = is_string($value) ? self::parseTimeText($value) : $value;
        if (!$time instanceof \DateTimeInterface || $time->getTimestamp() > self::MAX_TIMESTAMP) {
            throw Options::createError($name, $value, 'is not a valid time; write it like 2025-03-01 14:30:00');
        }
        return gmdate('Y-m-d\TH:i:s', $time->getTimestamp()) . $time->format('.u\Z');
    }

    private static function parseDurationText(string $text): ?float
    {
        $text = preg_replace('/^\+/', '', trim($text));
        if (preg_match('/^(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/iD', $text)) {
            return (float) $text;
        }
        foreach (self::listDurationFormats() as $pattern) {
            $amounts = preg_match("/^$pattern$/D", $text, $groups) ? array_slice($groups, 1) : [];
            $amounts = array_filter($amounts, static fn (string $amount): bool => $amount !== '');
            // Only the last amount may have a fraction.
            if ($amounts && !strpbrk(implode(array_slice($amounts, 0, -1)), '.,')) {
                [$seconds, $units] = [0.0, array_values(self::UNITS)];
                foreach ($amounts as $index => $amount) {
                    $seconds += (float) strtr($amount, ',', '.') * $units[$index];
                }
                return $seconds;
            }
        }
        return null;
    }

    /** @return list<string> For `1d 2h`, `1d 02:00:00` and `P1DT2H`. Group N captures the Nth of UNITS. */
    private static function listDurationFormats(): array
    {
        [$terms, $amount] = [[], self::AMOUNT];
        foreach (self::UNITS as $spellings => $seconds) {
            $terms[] = '(?:' . ($seconds > 3600 ? '(\d+)' : $amount) . "\s*(?:$spellings)(?:,\s+(?=\d)|\s*))?";
        }
        return [
            implode($terms),
            "$terms[0]$terms[1](\d+):(\d+):$amount",
            "(?i)P(?:(\d+)W)?(?:(\d+)D)?(?:T(?=\d)(?:{$amount}H)?(?:{$amount}M)?(?:{$amount}S)?)?",
        ];
    }

    private static function parseTimeText(string $text): ?\DateTimeImmutable
    {
        if (!preg_match(self::TIME_FORMAT, $text, $groups, PREG_UNMATCHED_AS_NULL)) {
            return null;
        }
        [, $date, $clock, $seconds, $offset, $zoneName] = $groups;
        try {
            $zone = $zoneName === null ? null : new \DateTimeZone($zoneName);
            $time = new \DateTimeImmutable("$date " . ($clock ?? '00:00') . ($seconds ?? ':00') . $offset, $zone);
        } catch (\Exception) {
            return null;
        }
        // PHP normalizes an invalid date such as February 30 instead of rejecting it.
        return $time->format('Y-m-d') === $date ? $time : null;
    }
}
