<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * Reflection metadata of a Job subclass. A job is transferred as JSON, and is never unserialized.
 *
 * @internal
 */
final class JobClass
{
    /** @var array<string, self> */
    private static array $instances = [];

    public readonly string $name;
    public readonly JobSettings $settings;

    /** @var \ReflectionClass<Job> */
    private readonly \ReflectionClass $class;

    /** @var array<string, int> The index of each constructor parameter. */
    private readonly array $parameters;

    /** @param class-string<Job> $class */
    public static function fromName(string $class): self
    {
        return self::$instances[$class] ??= new self($class);
    }

    /** @param class-string<Job> $class */
    private function __construct(string $class)
    {
        if (!is_subclass_of($class, Job::class) || !method_exists($class, 'handle')) {
            throw new \InvalidArgumentException("$class must extend Shiftboss\\Job and have handle()");
        }
        $this->name = $class::NAME ?? $class;
        $this->class = new \ReflectionClass($class);
        $parameters = array_column($this->class->getConstructor()?->getParameters() ?? [], 'name');
        $this->parameters = array_flip($parameters);
        $this->settings = new JobSettings($this->class, $parameters);
    }

    public function hasFailedMethod(): bool
    {
        return $this->class->hasMethod('failed');
    }

    /** @return array<string, mixed> */
    public function extractPayload(Job $job): array
    {
        $payload = [];
        foreach (array_keys($this->parameters) as $name) {
            if (!$this->class->hasProperty($name)) {
                throw new \LogicException("$this->name must keep \$$name in a property of that name");
            }
            $value = $this->class->getProperty($name)->getValue($job);
            if (is_object($value)) {
                throw new \InvalidArgumentException("\$$name of $this->name is an object; pass its id or an array");
            }
            $payload[$name] = $value;
        }
        return $payload;
    }

    /** Ignores $payload fields that are not constructor parameters, so that a producer can add fields. */
    public function buildJob(mixed $payload, Attempt $attempt): Job
    {
        try {
            $arguments = array_intersect_key((array) $payload, $this->parameters);
            return $this->class->newInstanceArgs($arguments)->setShiftbossAttempt($attempt);
        } catch (\TypeError $error) {
            throw new InvalidPayload($error->getMessage(), previous: $error);
        }
    }
}
