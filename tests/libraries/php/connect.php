<?php

declare(strict_types=1);

require __DIR__ . '/../../../worker/php/autoload.php';

function connectDatabase(string $url, string $parameters = ''): PDO
{
    $parts = parse_url($url);
    if (!isset($parts['scheme'])) {
        return new PDO("sqlite:$url");
    }
    $driver = $parts['scheme'] === 'mysql' ? 'mysql' : 'pgsql';
    $database = substr($parts['path'], 1);
    return new PDO("$driver:host=$parts[host];port=$parts[port];dbname=$database$parameters", $parts['user']);
}
