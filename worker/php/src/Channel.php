<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * The job and response pipes between a worker and its supervisor.
 *
 * @internal
 */
final class Channel
{
    /** @var resource */
    private $jobs;

    /** @var resource */
    private $responses;

    public function __construct()
    {
        $jobs = getenv('SHIFTBOSS_WORKER') ? self::openPipe(3, 'SHIFTBOSS_JOBS_PIPE', 'r') : false;
        $responses = $jobs ? self::openPipe(4, 'SHIFTBOSS_ANSWERS_PIPE', 'c') : false;
        if (!$jobs || !$responses) {
            $command = 'shiftboss work -- php ' . implode(' ', $_SERVER['argv'] ?? []);
            file_put_contents('php://stderr', "this program is a Shiftboss worker; start it with `$command`\n");
            exit(2);
        }
        [$this->jobs, $this->responses] = [$jobs, $responses];
    }

    /**
     * Returns null at the end of input. Sets `payload_error` if the payload is not decodable, as with
     * a lone surrogate.
     *
     * @return ?array<string, mixed>
     */
    public function readMessage(): ?array
    {
        $line = (string) fgets($this->jobs);
        // A signal can interrupt the read.
        while (!str_ends_with($line, "\n")) {
            if (feof($this->jobs)) {
                return null;
            }
            $line .= fgets($this->jobs);
        }
        try {
            return Json::decodeText($line);
        } catch (\JsonException $error) {
            // The fields before and after the payload are always decodable.
            return Json::decodeText(strstr($line, ',"payload":', true) . '}') + [
                'payload_error' => $error->getMessage(),
                'start_by' => preg_match('/,"start_by":(\d+)}$/', $line, $matches) ? (int) $matches[1] : null,
            ];
        }
    }

    /** @return list<int> The `seq` of each unread job. The jobs are consumed. */
    public function drainPipelinedJobs(): array
    {
        stream_set_blocking($this->jobs, false);
        preg_match_all('/^{"type":"job","seq":(\d+),/m', (string) stream_get_contents($this->jobs), $matches);
        return array_map('intval', $matches[1]);
    }

    /** @param array<string, mixed> $message */
    public function sendMessage(array $message): void
    {
        // Invalid UTF-8 is replaced in `log` messages, and is an error in all others.
        $flags = $message['type'] === 'log' ? JSON_INVALID_UTF8_SUBSTITUTE : 0;
        $this->writeLines(Json::encodeUncheckedValue($message, $flags) . "\n");
    }

    /** Blocks until every byte of $lines is in the response pipe. */
    public function writeLines(string $lines): void
    {
        while ($lines !== '') {
            $lines = substr($lines, fwrite($this->responses, $lines) ?: exit(1));
        }
    }

    /**
     * Opens $descriptor if it was inherited, else the path in $variable.
     *
     * @return resource|false
     */
    private static function openPipe(int $descriptor, string $variable, string $mode)
    {
        $path = getenv($variable);
        // Removed so that a job's child processes cannot open the pipe.
        putenv($variable);
        unset($_ENV[$variable], $_SERVER[$variable]);
        // An application's error handler may throw even under the `@` operator.
        set_error_handler(static fn (): bool => true);
        try {
            $inherited = fopen("php://fd/$descriptor", $mode === 'r' ? 'r' : 'w');
            // Under a sandbox or another user, $path may be inaccessible and $descriptor valid.
            if (!$path || !($expected = stat($path))) {
                return $inherited;
            }
            $actual = $inherited ? fstat($inherited) : false;
            if ($actual && [$expected['dev'], $expected['ino']] === [$actual['dev'], $actual['ino']]) {
                return $inherited;
            }
            return fopen($path, "{$mode}e");
        } finally {
            restore_error_handler();
        }
    }
}
