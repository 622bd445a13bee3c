<?php

// The benchmark's PHP worker.

declare(strict_types=1);

require __DIR__ . '/../../../worker/php/autoload.php';

final class Noop extends Shiftboss\Job
{
    public const NAME = 'noop';

    public function __construct(public string $data)
    {
    }

    public function handle(): void
    {
    }
}

final class Stamp extends Shiftboss\Job
{
    public const NAME = 'stamp';

    public function __construct(public int $sentNs)
    {
    }

    public function handle(): void
    {
        $latencyNs = hrtime(true) - $this->sentNs;
        $entry = "pickup {$this->attempt()->jobId} " . getmypid() . " $latencyNs\n";
        file_put_contents(getenv('BENCH_EXECUTION_LOG'), $entry, FILE_APPEND);
    }
}

(new Shiftboss\Worker())->register(Noop::class)->register(Stamp::class)->run();
