<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * Encodes job responses as protocol lines.
 *
 * @internal
 */
final class Responses
{
    private const MAX_LINE_BYTES = 32 << 20;

    /** The supervisor truncates an error's `message` and `trace` to at most this length. */
    private const MAX_ERROR_BYTES = 256 << 10;

    public static function encodeSkip(int $seq): string
    {
        return "{\"type\":\"skip\",\"seq\":$seq}\n";
    }

    /** Encodes `done`, with `result_error` instead of a $result that cannot be stored. */
    public static function encodeDone(int $seq, Attempt $attempt, mixed $result): string
    {
        $fields = '';
        if ($attempt->followUps) {
            $messages = array_map(static fn (NewJob $job): array => $job->asMessage(), $attempt->followUps);
            $fields .= ',"dispatch":' . Json::encodeUncheckedValue($messages);
        }
        if ($attempt->artifacts) {
            $fields .= ',"artifacts":' . Json::encodeUncheckedValue((object) $attempt->artifacts);
        }
        if ($result !== null) {
            try {
                $json = Json::encodeValue('the result', $result);
                if (strlen($fields) + strlen($json) + 64 > self::MAX_LINE_BYTES) {
                    throw new \LengthException('the result, follow-ups and artifacts exceed 32 MiB');
                }
                $fields .= ",\"result\":$json";
            } catch (\Throwable $error) {
                $fields .= ',"result_error":' . self::encodeError('invalid_result', $error->getMessage());
            }
        }
        return "{\"type\":\"done\",\"seq\":$seq$fields}\n";
    }

    public static function encodeInvalidPayload(int $seq, string $message): string
    {
        $error = self::encodeError('invalid_payload', $message);
        return "{\"type\":\"fail\",\"seq\":$seq,\"error\":$error,\"retry\":false}\n";
    }

    /** @param list<string> $permanentErrors */
    public static function encodeFailure(int $seq, \Throwable $error, array $permanentErrors): string
    {
        // A subclass that does not call its parent's constructor has no delay.
        $hasDelay = ($error instanceof Snooze || $error instanceof RetryLater) && isset($error->delay);
        $delay = Json::encodeUncheckedValue($hasDelay ? Time::parseDuration('delay', $error->delay) : null);
        if ($error instanceof Snooze) {
            return "{\"type\":\"snooze\",\"seq\":$seq,\"seconds\":$delay}\n";
        }
        // The supervisor matches `permanent_errors` by exact type, so subclasses are matched here.
        $parents = array_filter($permanentErrors, static fn (string $class): bool => is_subclass_of($error, $class));
        $retry = Json::encodeUncheckedValue(!$error instanceof PermanentError && ($hasDelay || !$parents));
        $type = $error instanceof InvalidPayload ? 'invalid_payload' : get_debug_type($error);
        $details = self::encodeError($type, $error->getMessage(), self::formatTrace($error));
        return "{\"type\":\"fail\",\"seq\":$seq,\"error\":$details,\"retry\":$retry,\"retry_in\":$delay}\n";
    }

    private static function encodeError(string $type, string $message, ?string $trace = null): string
    {
        $texts = array_map(
            static fn (string $text): string => substr($text, 0, self::MAX_ERROR_BYTES),
            compact('type', 'message') + ($trace === null ? [] : compact('trace')),
        );
        return Json::encodeUncheckedValue($texts, JSON_INVALID_UTF8_SUBSTITUTE);
    }

    /** Omits call arguments and the output of `__toString`, since either may contain a secret. */
    private static function formatTrace(\Throwable $error): string
    {
        $lines = [];
        for ($prefix = ''; $error !== null; [$error, $prefix] = [$error->getPrevious(), "\nCaused by "]) {
            $type = get_debug_type($error);
            $lines[] = "$prefix$type: {$error->getMessage()} in {$error->getFile()}:{$error->getLine()}";
            foreach ($error->getTrace() as $index => $frame) {
                $location = isset($frame['file']) ? "$frame[file]($frame[line])" : '[internal function]';
                // The name of an anonymous class continues after a NUL.
                $class = explode("\0", $frame['class'] ?? '')[0];
                $lines[] = "#$index $location: $class" . ($frame['type'] ?? '') . "$frame[function]()";
            }
        }
        return implode("\n", $lines);
    }
}
