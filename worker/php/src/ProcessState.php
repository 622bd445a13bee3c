<?php

declare(strict_types=1);

namespace Shiftboss;

// Imported functions are bound at compile time, which matters for code that runs after every job.
use function date_default_timezone_get;
use function ini_get;
use function is_resource;
use function pcntl_signal_get_handler;
use function setlocale;

/**
 * Process-wide state that a job can change, and its restoration to the values at boot.
 *
 * @internal
 */
final class ProcessState
{
    /** The ini directives that are compared after every job, including trivial ones. */
    private const COMMON_DIRECTIVES = [
        'memory_limit', 'max_execution_time', 'error_reporting', 'precision', 'serialize_precision',
        'default_socket_timeout', 'default_charset', 'include_path', 'pcre.backtrack_limit', 'bcmath.scale',
        'zend.enable_gc', 'open_basedir',
    ];
    private const FULL_COMPARISON_INTERVAL_NS = 2_000_000;

    /** A job that is shorter than this many system calls is trivial. Building a Job takes as long as three. */
    private const TRIVIAL_JOB_SYSCALLS = 5;
    private const SIGNALS = ['SIGALRM', 'SIGCHLD', 'SIGHUP', 'SIGINT', 'SIGPIPE', 'SIGTERM', 'SIGUSR1', 'SIGUSR2'];

    /** Bounds the search for the boot-time error handler, which a job may have removed. */
    private const MAX_ERROR_HANDLER_DEPTH = 1000;

    /** @var array<string, ?string> */
    private readonly array $directives;

    /** @var array<string, string|false> */
    private readonly array $commonDirectives;

    /** @var array<string, string> */
    private array $environment;

    /** @var array<int, mixed> */
    private array $signalHandlers = [];

    private readonly mixed $errorHandler;
    private readonly int $outputLevel;
    private readonly string $directory;
    private readonly int $umask;
    private readonly string $timeZone;
    private readonly string $locale;
    private readonly int $pid;
    private readonly int $timeLimit;
    private readonly int $maxRetainedBytes;
    private readonly bool $hasStandardStreams;
    private int $includedFileCount;
    private int $nextFullComparison = 0;
    private int $maxTrivialDuration;

    public function __construct()
    {
        $this->directives = ini_get_all(null, false);
        $this->commonDirectives = array_combine(self::COMMON_DIRECTIVES, array_map('ini_get', self::COMMON_DIRECTIVES));
        $this->environment = getenv();
        $this->includedFileCount = count(get_included_files());
        if (function_exists('pcntl_signal_get_handler') && function_exists('pcntl_alarm')) {
            foreach (array_map('constant', self::SIGNALS) as $signal) {
                $this->signalHandlers[$signal] = pcntl_signal_get_handler($signal);
            }
        }
        $this->errorHandler = self::getErrorHandler();
        $this->outputLevel = ob_get_level();
        $this->directory = getcwd() ?: '/';
        $this->umask = umask();
        $this->timeZone = date_default_timezone_get();
        $this->locale = (string) setlocale(LC_ALL, '0');
        $this->pid = (int) getmypid();
        $this->timeLimit = (int) ini_get('max_execution_time');
        $this->hasStandardStreams = defined('STDOUT') && is_resource(STDOUT) && is_resource(STDERR);
        $this->maxTrivialDuration = self::TRIVIAL_JOB_SYSCALLS * self::measureSyscallDuration();
        $limit = self::parseByteCount((string) ini_get('memory_limit'));
        $this->maxRetainedBytes = $limit > 0 ? intdiv($limit + memory_get_usage(), 2) : PHP_INT_MAX;
    }

    /**
     * Returns why the process cannot run another job, or null if it can.
     *
     * Reading kernel state and every ini directive takes far longer than a trivial job. After trivial
     * jobs they are compared only every FULL_COMPARISON_INTERVAL_NS, until a change is detected.
     */
    public function restoreSnapshot(int $jobStartTime, bool $hasJobFailed): ?string
    {
        $now = hrtime(true);
        $reason = null;
        $isFullComparisonDue = $now >= $this->nextFullComparison || $now - $jobStartTime >= $this->maxTrivialDuration;
        if ($isFullComparisonDue) {
            if (getmypid() !== $this->pid) {
                // The handler returned in a child of `pcntl_fork`.
                exit((int) $hasJobFailed);
            }
            $reason = $this->restoreKernelState();
            $this->nextFullComparison = $now + self::FULL_COMPARISON_INTERVAL_NS;
        }
        foreach ($this->signalHandlers as $signal => $handler) {
            if (pcntl_signal_get_handler($signal) !== $handler) {
                pcntl_alarm(0);
                // PHP reports the default for SIGPIPE, which the CLI ignores.
                pcntl_signal($signal, $signal === SIGPIPE && $handler === SIG_DFL ? SIG_IGN : $handler);
            }
        }
        if (self::getErrorHandler() !== $this->errorHandler) {
            $this->restoreErrorHandler();
        }
        if (ob_get_level() > 0 && !$this->flushOutputBuffers()) {
            $reason = 'a job left an output buffer that cannot be removed';
        }
        clearstatcache();
        if (date_default_timezone_get() !== $this->timeZone) {
            date_default_timezone_set($this->timeZone);
        }
        if (setlocale(LC_ALL, '0') !== $this->locale) {
            setlocale(LC_ALL, $this->locale);
        }
        $hasChanged = false;
        foreach ($this->commonDirectives as $name => $value) {
            if (ini_get($name) !== $value) {
                $hasChanged = true;
            }
        }
        if ($hasChanged || $isFullComparisonDue) {
            $reason = $this->restoreDirectives() ?? $reason;
        }
        if ($this->timeLimit > 0) {
            // The limit would otherwise apply to the sum of all jobs.
            set_time_limit($this->timeLimit);
        }
        if ($this->hasStandardStreams && !(is_resource(STDOUT) && is_resource(STDERR))) {
            $reason = 'a job closed STDOUT or STDERR';
        }
        return $reason;
    }

    /** Whether jobs have retained more than half of the memory that `memory_limit` left at boot. */
    public function isLowOnMemory(): bool
    {
        if (memory_get_usage() <= $this->maxRetainedBytes) {
            return false;
        }
        gc_collect_cycles();
        return memory_get_usage() > $this->maxRetainedBytes;
    }

    private function restoreKernelState(): ?string
    {
        $hadAlarm = $this->signalHandlers && pcntl_alarm(0) > 0;
        $hasUmaskChanged = umask($this->umask) !== $this->umask;
        $hasDirectoryChanged = getcwd() !== $this->directory;
        $hasEnvironmentChanged = getenv() !== $this->environment;
        if ($hadAlarm || $hasUmaskChanged || $hasDirectoryChanged || $hasEnvironmentChanged) {
            $this->maxTrivialDuration = 0;
        }
        if ($hasEnvironmentChanged) {
            $this->restoreEnvironment();
        }
        if ($hasDirectoryChanged && !(is_dir($this->directory) && chdir($this->directory))) {
            return "the working directory $this->directory no longer exists";
        }
        return null;
    }

    private function restoreDirectives(): ?string
    {
        $this->includedFileCount = count(get_included_files());
        $current = ini_get_all(null, false);
        if ($current === $this->directives) {
            return null;
        }
        $reason = null;
        set_error_handler(static fn (): bool => true);
        foreach (array_diff_assoc($this->directives, $current) as $name => $value) {
            $value === null ? ini_restore($name) : ini_set($name, $value);
            $this->maxTrivialDuration = 0;
            if ((string) ini_get($name) !== (string) $value) {
                $reason = "a job changed $name, which cannot be restored";
            }
        }
        restore_error_handler();
        return $reason;
    }

    private function restoreEnvironment(): void
    {
        $current = getenv();
        $fileCount = count(get_included_files());
        if ($fileCount !== $this->includedFileCount) {
            // New variables are retained, because the file that set them is included only once.
            [$this->environment, $this->includedFileCount] = [$this->environment + $current, $fileCount];
        }
        foreach (array_keys(array_diff_key($current, $this->environment)) as $name) {
            putenv((string) $name);
        }
        foreach (array_diff_assoc($this->environment, $current) as $name => $value) {
            putenv("$name=$value");
        }
        // The order of the variables may have changed.
        $this->environment = getenv();
    }

    private function flushOutputBuffers(): bool
    {
        while (ob_get_level() > $this->outputLevel) {
            if (!(ob_get_status()['flags'] & PHP_OUTPUT_HANDLER_REMOVABLE)) {
                return false;
            }
            ob_end_flush();
        }
        if (ob_get_length() && ob_get_status()['flags'] & PHP_OUTPUT_HANDLER_FLUSHABLE) {
            ob_flush();
        }
        return true;
    }

    private function restoreErrorHandler(): void
    {
        for ($depth = 0; $depth < self::MAX_ERROR_HANDLER_DEPTH; $depth++) {
            restore_error_handler();
            if (self::getErrorHandler() === $this->errorHandler) {
                return;
            }
        }
        set_error_handler($this->errorHandler);
    }

    private static function getErrorHandler(): mixed
    {
        $handler = set_error_handler(null);
        restore_error_handler();
        return $handler;
    }

    private static function measureSyscallDuration(): int
    {
        $minimum = PHP_INT_MAX;
        for ($round = 0; $round < 200; $round++) {
            $startTime = hrtime(true);
            getmypid();
            $minimum = min($minimum, hrtime(true) - $startTime);
        }
        return $minimum;
    }

    private static function parseByteCount(string $text): int
    {
        return (int) $text << (['k' => 10, 'm' => 20, 'g' => 30][strtolower(substr(trim($text), -1))] ?? 0);
    }
}
