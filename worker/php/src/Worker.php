<?php

declare(strict_types=1);

namespace Shiftboss;

/** Registers handlers, and runs their jobs sequentially in a process that boots once. */
final class Worker
{
    /** @var array<string, \Closure(Attempt): mixed> */
    private array $handlers = [];

    /** @var array<string, array<string, mixed>> */
    private array $settings = [];

    /** @param class-string<Job> ...$classes */
    public function register(string ...$classes): self
    {
        foreach ($classes as $name) {
            $class = JobClass::fromName($name);
            $settings = $class->settings->getHandlerSettings();
            if ($class->hasFailedMethod()) {
                if (isset($settings['on_buried'])) {
                    throw new \LogicException("$name has both failed() and \$onBuried");
                }
                $settings['on_buried'] = "$class->name.failed";
                $this->handler($settings['on_buried'], static function (Attempt $attempt) use ($class): void {
                    ['job' => $job, 'error' => $error] = $attempt->payload;
                    $cause = new Buried($job['id'], $error['type'], $error['message'], $error['trace']);
                    $class->buildJob($job['payload'], $attempt)->failed($cause);
                });
            }
            $handle = static fn (Attempt $attempt): mixed => $class->buildJob($attempt->payload, $attempt)->handle();
            $this->handler($class->name, $handle, $settings);
        }
        return $this;
    }

    /**
     * Registers a function as the handler $name.
     *
     * @param callable(Attempt): mixed $handler
     * @param array<string, mixed> $settings As in the config file, such as `['max_attempts' => 5]`.
     */
    public function handler(string $name, callable $handler, array $settings = []): self
    {
        if (isset($this->handlers[$name])) {
            throw new \LogicException("there are two handlers named $name");
        }
        try {
            $this->settings[Options::parseName('name', $name)] = Options::parseSettings($settings);
        } catch (\InvalidArgumentException $error) {
            throw new \InvalidArgumentException("handler $name: {$error->getMessage()}");
        }
        $this->handlers[$name] = $handler(...);
        return $this;
    }

    /** Runs jobs until the supervisor closes the worker's input. */
    public function run(): void
    {
        (new Runner($this->handlers, $this->settings))->runJobs();
    }
}
