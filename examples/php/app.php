<?php

// An application that boots once per worker process, and indexes the words of documents.
//
//   shiftboss migrate && php app.php index README.md
//   shiftboss flush -- php app.php work

declare(strict_types=1);

namespace App;

use Shiftboss\{Buried, Job, PermanentError, Producer, Worker};

// With Composer: require 'vendor/autoload.php'.
require __DIR__ . '/../../worker/php/autoload.php';

function getDatabase(): \PDO
{
    static $database;
    if ($database === null) {
        $database = new \PDO('sqlite:shiftboss.db');
        $database->exec('CREATE TABLE IF NOT EXISTS words (word, path, count, PRIMARY KEY (word, path))');
    }
    return $database;
}

final class IndexDocument extends Job
{
    public int $tries = 5;
    public int $backoff = 30;
    public int $timeout = 60;

    public function __construct(public string $path)
    {
    }

    public function handle(): int
    {
        if (!is_readable($this->path)) {
            throw new PermanentError("cannot read $this->path");
        }
        $counts = array_count_values(str_word_count(strtolower(file_get_contents($this->path)), 1));
        $sql = 'REPLACE INTO words SELECT key, ?, value FROM json_each(?)';
        getDatabase()->prepare($sql)->execute([$this->path, json_encode((object) $counts)]);
        return count($counts);
    }

    public function failed(Buried $error): void
    {
        error_log("$this->path was not indexed: {$error->getMessage()}");
    }
}

$producer = new Producer(getDatabase());
if (($argv[1] ?? '') === 'work') {
    (new Worker())->register(IndexDocument::class)->run();
} else {
    $jobs = array_map(static fn (string $path): Job => new IndexDocument($path), array_slice($argv, 2));
    echo implode(' ', $producer->enqueueMany($jobs)), "\n";
}
