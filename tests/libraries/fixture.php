<?php

// The PHP fixture of the library conformance suite: `worker`, `inline`, `client` or `produce URL`.
// `produce` uses WordPress if the path of its wp-includes directory follows.

declare(strict_types=1);

use Shiftboss\{Attempt, Buried, Job, NewJob, PermanentError, Producer, Report, RetryLater, Snooze, Worker};

require __DIR__ . '/../../worker/php/autoload.php';

final class Scripted extends Exception
{
}

final class ActionJob extends Job
{
    public const NAME = 'act';

    public function __construct(private string $do)
    {
    }

    public function handle(): mixed
    {
        $attempt = $this->attempt();
        if ($this->do === 'resume' && $attempt->progress === null) {
            $attempt->reportProgress(['done' => 7]);
            throw new Snooze(0);
        }
        $origin = ['from' => $attempt->jobId];
        match ($this->do) {
            'raise' => throw new Scripted("naïve \xff 🚀"),
            'permanent' => throw new PermanentError('unrecoverable'),
            'retry' => throw new RetryLater('2h'),
            'log' => [$attempt->log('logged'), print('{"type":"fail"}')],
            'follow' => $attempt->dispatch('echo', $origin, priority: 3, delay: '1h', maxAttempts: 9),
            'crash' => exit(9),
            default => null,
        };
        return $this->do === 'unencodable' ? NAN : $attempt->progress;
    }
}

final class TunedJob extends Job
{
    public const NAME = 'tuned';

    public $queue = 'tuned';
    public $tries = 2;
    public $retryAfter = [0];

    public function __construct(public int $number)
    {
    }

    public function handle(): void
    {
        throw new Scripted('tuned');
    }

    public function failed(Buried $error): void
    {
        $job = ['id' => $error->jobId, 'payload' => ['number' => $this->number]];
        $this->attempt()->dispatch('echo', ['job' => $job, 'error' => ['type' => $error->type]]);
    }
}

function connectDatabase(string $url, ?string $wordpress): PDO|wpdb
{
    $parts = parse_url($url);
    if ($wordpress !== null) {
        define('ABSPATH', dirname($wordpress) . '/');
        define('WP_DEBUG', false);
        define('WP_CONTENT_DIR', '/nonexistent');
        define('WPINC', 'wp-includes');
        array_map(fn ($name) => require "$wordpress/$name.php", ['load', 'plugin', 'functions', 'class-wpdb']);
        return new wpdb($parts['user'], '', substr($parts['path'], 1), "$parts[host]:$parts[port]");
    }
    if (!isset($parts['scheme'])) {
        return new PDO("sqlite:$url");
    }
    $driver = $parts['scheme'] === 'mysql' ? 'mysql' : 'pgsql';
    return new PDO("$driver:host=$parts[host];port=$parts[port];dbname=" . substr($parts['path'], 1), $parts['user']);
}

function runProducer(PDO|wpdb $connection): void
{
    $producer = new Producer($connection);
    $connection->query('BEGIN');
    $producer->enqueue(new ActionJob('rolled back'));
    $producer->startWorkflow('w');
    $connection->query('ROLLBACK');
    $connection->query('BEGIN');
    $receipts = [
        $producer->enqueue('echo', ['text' => "é🚀 ' %s ? \\", 'big' => PHP_INT_MAX]),
        $producer->enqueue(
            'echo',
            queue: 'q',
            priority: -3,
            at: new DateTimeImmutable('2087-01-01Z'),
            expires: new DateTimeImmutable('2087-01-02Z'),
            maxAttempts: 7,
            timeout: '5m',
            backoff: [1, '2s'],
            idempotencyKey: 'i',
            uniqueKey: 'u',
            key: 'k',
            cost: 2,
        ),
        ...$producer->enqueueMany(array_map(fn ($index) => new NewJob('echo', [$index]), range(0, 1199))),
    ];
    $producer->signalWorkflow($producer->startWorkflow('w', ['n' => 1], idempotencyKey: 'k'), 'x', 2);
    $producer->signalWorkflow(['w', 'k'], 'y', ['k' => 3]);
    $connection->query('COMMIT');
    echo implode(' ', $receipts);
}

function runApiClient(): void
{
    $client = new Shiftboss\Client();
    $id = $client->enqueue('echo', ['text' => 'é🚀', 'big' => PHP_INT_MAX], queue: 'a&b', delay: '1h');
    $ids = $client->enqueueMany(array_map(fn ($index) => new NewJob('echo', [$index], queue: 'a&b'), [1, 2]));
    $buriedIds = array_column(iterator_to_array($client->deadLetters('dead', errorType: 'Unrecoverable')), 'id');
    $counts = [$client->retryDeadLetters(array_splice($buriedIds, 0, 2)), $client->deleteDeadLetters($buriedIds)];
    echo implode(' ', [$id, ...$ids, $client->size('a&b'), $client->job($id)['payload']['big'], ...$counts]);
    try {
        $client->job(999);
    } catch (Shiftboss\ApiError $error) {
        echo "\n{$error->getCode()} {$error->getMessage()}\n";
    }
}

if ($argv[1] === 'client') {
    runApiClient();
} elseif ($argv[1] === 'produce') {
    runProducer(connectDatabase($argv[2], $argv[3] ?? null));
} elseif ($argv[1] === 'inline') {
    [$logged, $dispatching] = [Report::runInline(new ActionJob('log')), Report::runInline(new ActionJob('follow'))];
    $resumed = Report::runInline(new ActionJob('resume'), progress: 7);
    echo " {$logged->logs[0]} {$dispatching->dispatched[0]->handler} $resumed->result";
} else {
    (new Worker())
        ->register(ActionJob::class, TunedJob::class)
        ->handler('echo', fn (Attempt $attempt) => $attempt->payload)
        ->handler('keep', function (Attempt $attempt) {
            $attempt->saveArtifact("$attempt->workflow", $attempt->payload);
            return [];
        })
        ->handler('wait', function (Attempt $attempt) {
            touch("started-$attempt->jobId");
            usleep($attempt->payload['ms'] * 1000);
            return getmypid();
        })
        ->run();
}
