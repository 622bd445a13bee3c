<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * JSON encoding of payloads, results, progress and artifacts.
 *
 * @internal
 */
final class Json
{
    private const FLAGS = JSON_THROW_ON_ERROR | JSON_PRESERVE_ZERO_FRACTION | JSON_UNESCAPED_SLASHES
        | JSON_UNESCAPED_UNICODE;
    private const MAX_VALUE_BYTES = 8 << 20;
    private const MAX_DEPTH = 128;

    public static function encodeUncheckedValue(mixed $value, int $flags = 0): string
    {
        return json_encode($value, $flags | self::FLAGS);
    }

    /** Encodes an application's $value within the store's limits. $name identifies it in error messages. */
    public static function encodeValue(string $name, mixed $value): string
    {
        return self::encodeConvertedValue($name, self::convertValue($name, $value));
    }

    /** Like encodeValue(), for a $value that convertValue() returned. */
    public static function encodeConvertedValue(string $name, mixed $value): string
    {
        $json = self::encodeUncheckedValue($value);
        if (strlen($json) > self::MAX_VALUE_BYTES) {
            throw new \InvalidArgumentException("$name is " . strlen($json) . ' bytes of JSON; the limit is 8 MiB');
        }
        return $json;
    }

    /** Decodes an integer wider than 64 bits as a string, to preserve its digits. */
    public static function decodeText(string $text): mixed
    {
        return json_decode($text, true, 512, JSON_THROW_ON_ERROR | JSON_BIGINT_AS_STRING);
    }

    /** Copies $value, and converts the objects that `json_encode` rejects or encodes as empty. */
    public static function convertValue(string $name, mixed $value, int $maxDepth = self::MAX_DEPTH): mixed
    {
        if (!is_array($value) && !is_object($value)) {
            return $value;
        }
        if ($maxDepth === 0) {
            throw new \InvalidArgumentException("$name is nested more than " . self::MAX_DEPTH . ' levels deep');
        }
        if (is_array($value)) {
            $copy = [];
            foreach ($value as $key => $item) {
                $copy[$key] = is_scalar($item) ? $item : self::convertValue($name, $item, $maxDepth - 1);
            }
            return $copy;
        }
        if ($value instanceof \JsonSerializable && ($serialized = $value->jsonSerialize()) !== $value) {
            return self::convertValue($name, $serialized, $maxDepth - (int) is_object($serialized));
        }
        $properties = get_object_vars($value);
        return match (true) {
            $value instanceof \DateTimeInterface => $value->format('Y-m-d\TH:i:s.uP'),
            $value instanceof \UnitEnum => $value->value ?? $value->name,
            $value instanceof \Closure => throw new \InvalidArgumentException("$name contains a Closure"),
            $value instanceof \Generator => self::convertValue($name, [...$value], $maxDepth),
            !$properties && $value instanceof \Traversable
                => self::convertValue($name, iterator_to_array($value), $maxDepth),
            !$properties && $value instanceof \Stringable => (string) $value,
            default => (object) self::convertValue($name, $properties, $maxDepth),
        };
    }
}
