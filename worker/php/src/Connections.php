<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * The database connections that an application keeps between jobs. PHP has no registry of them, so
 * they are found by traversing global, static and captured variables.
 *
 * @internal
 */
final class Connections
{
    /** MySQL's codes for a connection that the server has closed. */
    private const DISCONNECT_CODES = [1927, 2006, 2013, 4031];

    /** Scans after failures take at most about 1/20 of a worker's time. */
    private const SCAN_INTERVAL_FACTOR = 20;

    /** Bounds the traversal of an array that contains a reference to itself. */
    private const MAX_ARRAY_DEPTH = 8;

    /** @var \WeakMap<\PDO|\mysqli, true> */
    private \WeakMap $connections;

    /** @var array<string, true> */
    private array $scannedHandlers = [];
    private int $nextScanTime = 0;

    /** @param array<string, \Closure> $handlers */
    public function __construct(private readonly array $handlers)
    {
        $this->connections = new \WeakMap();
    }

    /** Rolls back the transactions that a job of $handler left open. Returns whether PDO reported any. */
    public function rollBackTransactions(string $handler, bool $hasJobFailed): bool
    {
        // A lazy connection is usually opened by the first job of a handler.
        if (!isset($this->scannedHandlers[$handler]) || ($hasJobFailed && hrtime(true) >= $this->nextScanTime)) {
            $this->scannedHandlers[$handler] = true;
            $this->scanVariables();
        }
        $hasRolledBack = false;
        foreach ($this->connections as $connection => $_) {
            try {
                if ($connection instanceof \PDO && $connection->inTransaction()) {
                    $hasRolledBack = true;
                    $connection->rollBack();
                } elseif ($hasJobFailed && self::hidesTransactionStatus($connection)) {
                    @$connection->query('ROLLBACK');
                }
            } catch (\Throwable) {
                // No transaction is open, or the connection is closed.
            }
        }
        return $hasRolledBack;
    }

    /** Whether $error or one of its causes reports a lost connection. */
    public static function isDisconnectError(?\Throwable $error): bool
    {
        for (; $error !== null; $error = $error->getPrevious()) {
            $code = match (true) {
                $error instanceof \PDOException => $error->errorInfo[1] ?? null,
                $error instanceof \mysqli_sql_exception => $error->getCode(),
                default => null,
            };
            if (in_array($code, self::DISCONNECT_CODES, true)) {
                return true;
            }
        }
        return false;
    }

    /** Whether $connection does not report a transaction that a `BEGIN` statement opened. */
    private static function hidesTransactionStatus(\PDO|\mysqli $connection): bool
    {
        return $connection instanceof \mysqli || $connection->getAttribute(\PDO::ATTR_DRIVER_NAME) === 'sqlite';
    }

    private function scanVariables(): void
    {
        [$startTime, $visited] = [hrtime(true), []];
        $pending = [$GLOBALS, $this->handlers, ...self::listStaticVariables()];
        while ($pending) {
            foreach (self::findObjects(array_pop($pending), self::MAX_ARRAY_DEPTH) as $object) {
                if (isset($visited[spl_object_id($object)])) {
                    continue;
                }
                $visited[spl_object_id($object)] = true;
                if ($object instanceof \PDO || $object instanceof \mysqli) {
                    $this->connections[$object] = true;
                } elseif ($object instanceof \Closure) {
                    $function = new \ReflectionFunction($object);
                    $pending[] = [$function->getClosureThis(), self::getStaticVariables($function)];
                } else {
                    $pending[] = get_mangled_object_vars($object);
                }
            }
        }
        $this->nextScanTime = $startTime + (hrtime(true) - $startTime) * self::SCAN_INTERVAL_FACTOR;
    }

    /**
     * @param array<mixed> $values
     * @return \Generator<object>
     */
    private static function findObjects(array $values, int $maxDepth): \Generator
    {
        foreach ($values as $value) {
            if (is_object($value)) {
                yield $value;
            } elseif (is_array($value) && $maxDepth > 0) {
                yield from self::findObjects($value, $maxDepth - 1);
            }
        }
    }

    /** @return list<array<string, mixed>> The static variables of each user-defined scope. */
    private static function listStaticVariables(): array
    {
        $variables = [];
        foreach (get_defined_functions()['user'] as $name) {
            $variables[] = self::getStaticVariables(new \ReflectionFunction($name));
        }
        foreach (get_declared_classes() as $name) {
            $class = new \ReflectionClass($name);
            foreach ($class->isUserDefined() ? [$class, ...$class->getMethods()] : [] as $scope) {
                $variables[] = self::getStaticVariables($scope);
            }
        }
        return array_values(array_filter($variables));
    }

    /** @return array<string, mixed> */
    private static function getStaticVariables(\ReflectionClass|\ReflectionFunctionAbstract $scope): array
    {
        try {
            return $scope instanceof \ReflectionClass ? $scope->getStaticProperties() : $scope->getStaticVariables();
        } catch (\Throwable) {
            // An initializer refers to an undefined constant.
            return [];
        }
    }
}
