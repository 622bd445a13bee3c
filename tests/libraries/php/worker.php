<?php

// A worker whose jobs modify process state, return objects and declare settings. With the argument
// `enqueue`, it enqueues the jobs that declare settings.

declare(strict_types=1);

use Shiftboss\{Attempt, Job, Producer, RetryLater, Snooze, Worker};

require __DIR__ . '/connect.php';

enum Color
{
    case Red;
}

final class Properties extends Job
{
    public $backoff = [7, '1m'];
    public $maxAttempts = 4;
    public $permanentErrors = [LogicException::class];
    public $priority = 2;
    public $timeout = 30;

    public function __construct(public bool $isSlow = false)
    {
        $this->timeout = $isSlow ? 90 : 30;
    }

    public function handle(): void
    {
        throw new DomainException('a subclass of a permanent error');
    }
}

final class Methods extends Job
{
    public function backoff(): array
    {
        return [5];
    }

    public function handle(): void
    {
    }
}

function getConnection(): PDO
{
    static $connection;
    return $connection ??= connectDatabase(getenv('APPLICATION_DATABASE'));
}

function logIn(string $password): void
{
    throw new RuntimeException('login failed');
}

function readState(): array
{
    echo "printed\n";
    $errorHandler = set_error_handler(null);
    restore_error_handler();
    return [
        'pid' => getmypid(),
        'directives' => ini_get_all(null, false),
        'errorHandler' => get_debug_type($errorHandler),
        'outputLevel' => ob_get_level(),
        'kernel' => [getcwd(), umask(), pcntl_alarm(0), getenv('LEAKED')],
        'signal' => get_debug_type(pcntl_signal_get_handler(SIGTERM)),
        'other' => [date_default_timezone_get(), setlocale(LC_ALL, '0'), error_reporting()],
    ];
}

function changeState(): void
{
    set_time_limit(600);
    ini_set('memory_limit', '20M');
    ini_set('arg_separator.output', ';');
    error_reporting(E_ERROR);
    set_error_handler(fn () => throw new ErrorException());
    set_error_handler(fn () => true);
    chdir('/');
    umask(0777);
    putenv('LEAKED=yes');
    pcntl_signal(SIGTERM, fn () => null);
    pcntl_alarm(600);
    date_default_timezone_set('Asia/Tokyo');
    setlocale(LC_ALL, 'C.UTF-8');
    ob_start();
    echo "buffered\n";
}

$handlers = [
    'read_state' => readState(...),
    'change_state' => changeState(...),
    'lock_output_buffer' => fn () => ob_start(null, 0, 0),
    'close_stdout' => fn () => fclose(STDOUT),
    'retain_memory' => function () {
        $GLOBALS['retained'][] = str_repeat('x', 4 << 20);
    },
    'return_in_forked_child' => fn () => ($pid = pcntl_fork()) ? pcntl_waitpid($pid, $status) === $pid : null,
    'query' => function (Attempt $attempt) {
        foreach ($attempt->payload as $sql) {
            $result = $sql === 'BEGIN' ? getConnection()->beginTransaction() : getConnection()->query($sql);
        }
        return $result->fetchColumn();
    },
    'query_mysqli' => function (Attempt $attempt) {
        $url = parse_url(getenv('APPLICATION_DATABASE'));
        $GLOBALS['mysqli'] ??= new mysqli($url['host'], $url['user'], '', substr($url['path'], 1), $url['port']);
        return array_map($GLOBALS['mysqli']->query(...), $attempt->payload)[0]->fetch_column();
    },
    'log_in' => function () {
        try {
            logIn('hunter2');
        } catch (RuntimeException $cause) {
            throw new Exception('wrapped', previous: $cause);
        }
    },
    'generator' => fn () => yield from [1, 2],
    'return_common_types' => fn () => [
        new DateTimeImmutable('2020-01-02 03:04:05+01:00'),
        Color::Red,
        new SplFileInfo('a/b'),
        (object) ['items' => new LimitIterator(new ArrayIterator([1, 2, 3]), 0, 2)],
    ],
    'return_invalid_result' => function (Attempt $attempt) {
        $attempt->dispatch('generator');
        $cycle = new stdClass();
        $cycle->self = $cycle;
        $results = ['nan' => NAN, 'cycle' => $cycle, 'bytes' => "\xff"];
        return $results[$attempt->payload] ?? str_repeat('x', 40 << 20);
    },
    'use_invalid_delay' => fn (Attempt $attempt) => match ($attempt->payload) {
        'dispatch' => $attempt->dispatch('generator', delay: 'soon'),
        'snooze' => throw new Snooze('soon'),
        'retry' => throw new RetryLater('soon'),
    },
];

if (($argv[1] ?? '') === 'enqueue') {
    $producer = new Producer(connectDatabase(getenv('SHIFTBOSS_DATABASE')));
    $producer->enqueueMany([new Properties(), new Properties(true)]);
    exit;
}
ini_set('zend.exception_ignore_args', '0');
ini_set('zend.exception_string_param_max_len', '15');
ini_set('memory_limit', $argv[1] ?? '-1');
$worker = (new Worker())->register(Properties::class, Methods::class);
array_map($worker->handler(...), array_keys($handlers), $handlers);
$worker->run();
