<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * Validates job options and handler settings, and converts them to protocol values. The supervisor
 * applies the same rules, but only after the caller has received a receipt.
 *
 * @internal
 */
final class Options
{
    private const SETTINGS = [
        'queue', 'max_attempts', 'backoff', 'timeout', 'at_most_once', 'limit', 'cost', 'on_disconnect',
        'on_buried', 'permanent_errors',
    ];
    private const MAX_NAME_BYTES = 200;
    private const MAX_KEY_BYTES = 4096;

    /**
     * @param array<string, mixed> $settings
     * @return array<string, mixed>
     */
    public static function parseSettings(array $settings): array
    {
        foreach (array_diff(array_keys($settings), self::SETTINGS) as $name) {
            throw new \InvalidArgumentException("$name is not a setting; choose from " . implode(', ', self::SETTINGS));
        }
        return self::parseFields($settings);
    }

    /**
     * @param array<string, mixed> $fields Options or settings, under their protocol names.
     * @return array<string, mixed> The parsed fields, without null values.
     */
    public static function parseFields(array $fields): array
    {
        $parsed = [];
        foreach ($fields as $name => $value) {
            if ($value !== null) {
                $parsed[$name] = self::parseField($name, $value);
            }
        }
        return $parsed;
    }

    public static function parseName(string $name, mixed $value): string
    {
        $text = self::parseKey($name, $value, self::MAX_NAME_BYTES);
        if (preg_match('/[,\p{Cc}]|^\p{Z}|\p{Z}$/uD', $text)) {
            $reason = 'contains a comma, a control character, or leading or trailing white space';
            throw self::createError($name, $text, $reason);
        }
        return $text;
    }

    public static function parseKey(string $name, mixed $value, int $maxBytes = PHP_INT_MAX): string
    {
        $text = $value instanceof \BackedEnum ? (string) $value->value : $value;
        $reason = match (true) {
            !is_string($text) => 'must be a string, not ' . get_debug_type($text),
            $text === '' => 'cannot be empty',
            strlen($text) > $maxBytes => 'is ' . strlen($text) . " bytes long; the limit is $maxBytes",
            !preg_match('//u', $text) => 'is not valid UTF-8',
            default => null,
        };
        return $reason === null ? $text : throw new \InvalidArgumentException("$name $reason");
    }

    public static function createError(string $name, mixed $value, string $reason): \InvalidArgumentException
    {
        $formatted = is_scalar($value) ? var_export($value, true) : get_debug_type($value);
        return new \InvalidArgumentException("$name: $formatted $reason");
    }

    private static function parseField(string $name, mixed $value): mixed
    {
        return match ($name) {
            'queue', 'limit', 'on_buried' => self::parseName($name, $value),
            'priority' => self::parseInteger($name, $value, -32768, 32767),
            'max_attempts', 'cost' => self::parseInteger($name, $value, 1, 2 ** 32 - 1),
            'delay', 'expires' => Time::parseDuration($name, $value),
            'at', 'expires_at' => Time::formatTime($name, $value),
            'timeout' => self::parseTimeout($value),
            'backoff' => self::parseBackoff($value),
            'idempotency_key' => self::parseKey($name, $value),
            'unique_key', 'key' => self::parseKey($name, $value, self::MAX_KEY_BYTES),
            'at_most_once' => is_bool($value) ? $value : throw self::createError($name, $value, 'must be a bool'),
            'on_disconnect' => in_array($value, ['stop', 'continue'], true)
                ? $value
                : throw self::createError($name, $value, "must be 'stop' or 'continue'"),
            'permanent_errors' => array_map(
                static fn (mixed $type): string => ltrim(self::parseKey($name, $type), '\\'),
                array_values((array) $value),
            ),
        };
    }

    private static function parseInteger(string $name, mixed $value, int $minimum, int $maximum): int
    {
        $number = is_string($value) && preg_match('/^[+-]?\d+$/D', $value) ? (int) $value : $value;
        return is_int($number) && $number >= $minimum && $number <= $maximum
            ? $number
            : throw self::createError($name, $value, "is not an integer between $minimum and $maximum");
    }

    private static function parseTimeout(mixed $value): int|float|string
    {
        return $value === 'none'
            ? $value
            : (Time::parseDuration('timeout', $value)
                ?: throw new \InvalidArgumentException("timeout cannot be 0; for no limit, use 'none'"));
    }

    /** @return string|list<int|float> */
    private static function parseBackoff(mixed $value): string|array
    {
        if ($value === 'exponential') {
            return $value;
        }
        $steps = is_string($value) ? explode(',', $value) : (is_array($value) ? array_values($value) : [$value]);
        return array_map(static fn (mixed $step): int|float => Time::parseDuration('backoff', $step), $steps)
            ?: throw new \InvalidArgumentException('backoff needs at least one duration');
    }
}
