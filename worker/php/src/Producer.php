<?php

declare(strict_types=1);

namespace Shiftboss;

/** Writes inbox rows on the application's connection, within its transaction. */
final class Producer
{
    private const COLUMNS = ['key' => 'limit_key', 'at' => 'delay', 'expires_at' => 'expires'];
    private const MAX_STATEMENT_ROWS = 500;
    private const MAX_STATEMENT_BYTES = 2 << 20;

    private readonly string $driver;
    private readonly string $table;

    public function __construct(
        private readonly \PDO|\wpdb $connection,
        ?string $schema = null,
        ?string $tablePrefix = null,
    ) {
        $schema ??= getenv('SHIFTBOSS_SCHEMA') ?: '';
        $tablePrefix ??= getenv('SHIFTBOSS_TABLE_PREFIX') ?: 'shiftboss_';
        if (!preg_match('/^[a-z0-9_]*$/D', $schema . $tablePrefix)) {
            throw new \InvalidArgumentException('a schema and a table prefix must be made of a-z, 0-9 and _');
        }
        $this->driver = $connection instanceof \PDO ? $connection->getAttribute(\PDO::ATTR_DRIVER_NAME) : 'mysql';
        $qualifier = match ($this->driver) {
            'sqlite' => "{$schema}_",
            'mysql' => "`$schema`.",
            'pgsql' => "\"$schema\".",
            default => throw new \InvalidArgumentException("Shiftboss has no store for $this->driver"),
        };
        $this->table = ($schema === '' ? '' : $qualifier) . "{$tablePrefix}inbox";
    }

    /** Returns a receipt such as `i42`, which commands accept as a job id. See NewJob for $arguments. */
    public function enqueue(Job|string $job, mixed ...$arguments): string
    {
        return $this->enqueueMany([new NewJob($job, ...$arguments)])[0];
    }

    /**
     * Returns the receipts of $jobs in order. It is atomic only inside a transaction.
     *
     * @param iterable<Job|NewJob> $jobs
     * @return list<string>
     */
    public function enqueueMany(iterable $jobs): array
    {
        [$ids, $rows, $batchBytes] = [[], [], 0];
        foreach ($jobs as $job) {
            $row = self::buildRow($job instanceof Job ? new NewJob($job) : $job);
            $rowBytes = strlen(implode($row));
            $batchBytes += $rowBytes;
            if (count($rows) === self::MAX_STATEMENT_ROWS || ($rows && $batchBytes > self::MAX_STATEMENT_BYTES)) {
                array_push($ids, ...$this->insertRows($rows));
                [$rows, $batchBytes] = [[], $rowBytes];
            }
            $rows[] = $row;
        }
        array_push($ids, ...($rows ? $this->insertRows($rows) : []));
        return array_map(static fn (int|string $id): string => "i$id", $ids);
    }

    /** Returns a receipt such as `i42`, which commands accept as a run id. */
    public function startWorkflow(string $workflow, mixed $payload = [], ?string $idempotencyKey = null): string
    {
        $columns = Options::parseFields(['idempotency_key' => $idempotencyKey]);
        $columns['workflow'] = Options::parseName('workflow', $workflow);
        return $this->insertWorkflowCommand($payload, $columns);
    }

    /** @param int|string|array{string, string} $run An id, a receipt, or a workflow with an idempotency key. */
    public function signalWorkflow(int|string|array $run, string $signal, mixed $data = []): void
    {
        if (is_array($run) && array_keys($run) === [0, 1]) {
            $columns = [
                'workflow' => Options::parseName('workflow', $run[0]),
                'idempotency_key' => Options::parseKey('idempotency_key', "$run[1]"),
            ];
        } elseif (!is_array($run) && preg_match('/^i?\d+$/D', "$run")) {
            $columns = ['workflow_run' => "$run"];
        } else {
            throw Options::createError('run', $run, 'must be an id, a receipt or [workflow, idempotency key]');
        }
        $this->insertWorkflowCommand($data, $columns + ['workflow_signal' => Options::parseName('signal', $signal)]);
    }

    /** @param array<string, string> $columns */
    private function insertWorkflowCommand(mixed $payload, array $columns): string
    {
        $json = Json::encodeValue('the payload', $payload === [] ? new \stdClass() : $payload);
        return 'i' . $this->insertRows([['payload' => $json] + $columns])[0];
    }

    /** @return array<string, string> */
    private static function buildRow(NewJob $job): array
    {
        $row = ['handler' => $job->handler, 'payload' => $job->json];
        foreach ($job->fields as $name => $value) {
            $text = is_string($value) ? $value : trim(Json::encodeUncheckedValue($value), '[]');
            $row[self::COLUMNS[$name] ?? $name] = $text;
        }
        return $row;
    }

    /**
     * @param non-empty-list<array<string, string>> $rows
     * @return list<int|string>
     */
    private function insertRows(array $rows): array
    {
        [$columns, $tuples, $values] = [array_keys(array_merge(...$rows)), [], []];
        foreach ($rows as $row) {
            $placeholders = [];
            foreach ($columns as $column) {
                // WordPress would bind a null as an empty string.
                if (isset($row[$column])) {
                    [$placeholders[], $values[]] = $this->bindValue($column, $row[$column]);
                } else {
                    $placeholders[] = 'NULL';
                }
            }
            $tuples[] = '(' . implode(',', $placeholders) . ')';
        }
        $sql = "INSERT INTO $this->table (" . implode(',', $columns) . ') VALUES ' . implode(',', $tuples);
        if ($this->driver === 'pgsql') {
            return $this->executeStatement("$sql RETURNING id", $values);
        }
        $this->executeStatement($sql, $values);
        $connection = $this->connection;
        $id = (int) ($connection instanceof \PDO ? $connection->lastInsertId() : $connection->insert_id);
        $isMysqlBatch = $this->driver === 'mysql' && count($rows) > 1;
        $increment = $isMysqlBatch ? (int) $this->executeStatement('SELECT @@auto_increment_increment', [])[0] : 1;
        $firstId = $this->driver === 'sqlite' ? $id - count($rows) + 1 : $id;
        return array_map(static fn (int $index): int => $firstId + $index * $increment, array_keys($rows));
    }

    /** @return array{string, string} A placeholder and its value, which no connection character set alters. */
    private function bindValue(string $column, string $value): array
    {
        if ($this->driver === 'sqlite' || !preg_match('/[^\x01-\x7f]/', $value)) {
            return ['?', $value];
        }
        if ($this->driver === 'mysql') {
            return ['CONVERT(FROM_BASE64(?) USING utf8mb4)', base64_encode($value)];
        }
        if (str_contains($value, "\0")) {
            // PDO would truncate $value at the NUL.
            throw new \InvalidArgumentException("$column contains a NUL, which PostgreSQL cannot store");
        }
        return ["convert_from(decode(?, 'base64'), 'UTF8')", base64_encode($value)];
    }

    /**
     * Returns the first column of the result. Throws on failure even under PDO::ERRMODE_SILENT.
     *
     * @param list<string> $values
     * @return list<int|string>
     */
    private function executeStatement(string $sql, array $values): array
    {
        $connection = $this->connection;
        if ($connection instanceof \PDO) {
            $statement = $connection->prepare($sql);
            if ($statement && $statement->execute($values)) {
                return $statement->columnCount() > 0 ? $statement->fetchAll(\PDO::FETCH_COLUMN) : [];
            }
            $cause = ($statement ?: $connection)->errorInfo()[2];
        } else {
            $sql = $values ? $connection->prepare(strtr($sql, ['?' => '%s']), $values) : $sql;
            if ($connection->query($sql) !== false) {
                return $values ? [] : $connection->get_col();
            }
            $cause = $connection->last_error;
        }
        throw new \RuntimeException("cannot enqueue: $cause");
    }
}
