<?php

// Producer scenarios: `durations FILE`, `times`, `invalid` or `charset`.

declare(strict_types=1);

require __DIR__ . '/connect.php';

function buildNestedArray(int $depth): mixed
{
    return $depth > 0 ? [buildNestedArray($depth - 1)] : '[[';
}

date_default_timezone_set('Asia/Tokyo');
$optionSets = match ($argv[1]) {
    'durations' => array_map(fn ($line) => ['timeout' => $line], file($argv[2], FILE_IGNORE_NEW_LINES)),
    'times' => [
        ['at' => new DateTimeImmutable('2100-01-01Z'), 'delay' => 0],
        ['delay' => new DateInterval('PT0S'), 'at' => new DateTime('2100-01-01 09:00')],
        ['at' => '2100-01-01 09:00:00', 'expires' => '2100-01-02 09:00:00'],
        ['at' => '2100-01-01T01:00:00+01:00', 'payload' => buildNestedArray(128)],
        ['at' => '2099-12-31T19:00[America/New_York]', 'expires' => '2100-01-03'],
    ],
    'invalid' => [
        ['job' => 'a,b'],
        ['payload' => str_repeat('x', 9 << 20)],
        ['payload' => buildNestedArray(129)],
        ['queue' => ''],
        ['priority' => 40000],
        ['priority' => -40000],
        ['delay' => NAN],
        ['delay' => -1],
        ['at' => 'tomorrow'],
        ['at' => '2100-02-30'],
        ['at' => '2100-01-01', 'delay' => 5],
        ['expires' => 'soon'],
        ['maxAttempts' => 0],
        ['timeout' => 0],
        ['backoff' => []],
        ['backoff' => '1s,soon'],
        ['idempotencyKey' => ''],
        ['uniqueKey' => str_repeat('k', 5000)],
        ['key' => "\xff"],
        ['cost' => -1],
    ],
    'charset' => [['payload' => 'Zoë 😀', 'queue' => 'é😀']],
};
$url = getenv('SHIFTBOSS_DATABASE');
$charset = $url[0] === 'm' ? ';charset=latin1' : ';client_encoding=LATIN1';
$producer = new Shiftboss\Producer(connectDatabase($url, $charset));
foreach ($optionSets as $options) {
    try {
        echo $producer->enqueue(...$options + ['job' => 'h']), "\n";
    } catch (InvalidArgumentException $error) {
        echo "error: {$error->getMessage()}\n";
    }
}
