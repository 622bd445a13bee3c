<?php

// With `URL`, commits a job for each byte of standard input. With `URL BATCH ROUNDS`, prints the
// seconds that ROUNDS transactions of BATCH jobs take.

declare(strict_types=1);

require __DIR__ . '/../../../worker/php/autoload.php';

[, $url, $batchSize, $rounds] = array_pad($argv, 4, null);
$parts = parse_url($url);
$driver = ($parts['scheme'] ?? '') === 'mysql' ? 'mysql' : 'pgsql';
$pdo = isset($parts['scheme'])
    ? new PDO("$driver:host=$parts[host];port=$parts[port];dbname=" . substr($parts['path'], 1), $parts['user'])
    : new PDO("sqlite:$url");

[$producer, $startTime] = [new Shiftboss\Producer($pdo), microtime(true)];
if ($batchSize === null) {
    stream_set_read_buffer(STDIN, 0);
    while (fread(STDIN, 1) !== '') {
        $producer->enqueue('stamp', ['sentNs' => hrtime(true)]);
    }
    exit;
}
$createJob = fn () => new Shiftboss\NewJob('noop', ['data' => 'xxxxxxxxx']);
for ($round = 0; $round < (int) $rounds; $round++) {
    $pdo->beginTransaction();
    $producer->enqueueMany(array_map($createJob, range(1, (int) $batchSize)));
    $pdo->commit();
}
echo microtime(true) - $startTime, "\n";
