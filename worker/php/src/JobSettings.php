<?php

declare(strict_types=1);

namespace Shiftboss;

/**
 * Reads the settings that a subclass of Job declares as properties or methods.
 *
 * @internal
 */
final class JobSettings
{
    /** The protocol name of each property, of any visibility. */
    private const PROPERTIES = [
        'queue' => 'queue',
        'tries' => 'max_attempts',
        'retryAfter' => 'backoff',
        'timeout' => 'timeout',
        'atMostOnce' => 'at_most_once',
        'limit' => 'limit',
        'cost' => 'cost',
        'onDisconnect' => 'on_disconnect',
        'permanentErrors' => 'permanent_errors',
    ];

    /** These are settings only if they are public, since a job may have private fields of these names. */
    private const PUBLIC_PROPERTIES = [
        'backoff' => 'backoff',
        'maxAttempts' => 'max_attempts',
        'max_attempts' => 'max_attempts',
        'at_most_once' => 'at_most_once',
        'on_disconnect' => 'on_disconnect',
        'permanent_errors' => 'permanent_errors',
        'onBuried' => 'on_buried',
        'on_buried' => 'on_buried',
        'delay' => 'delay',
        'priority' => 'priority',
    ];
    private const METHODS = ['tries' => 'max_attempts', 'backoff' => 'backoff', 'retryAfter' => 'backoff'];

    /** Laravel's settings that Shiftboss lacks, and the closest equivalent of each. */
    private const UNSUPPORTED = [
        'maxExceptions' => '$tries',
        'retryUntil' => '$tries, or the option `expires`',
        'uniqueFor' => 'the option `uniqueKey`',
    ];

    /** The settings that can differ between jobs of a class. */
    private const JOB_OPTIONS = ['queue', 'max_attempts', 'backoff', 'timeout', 'cost', 'delay', 'priority'];

    /** @var array<string, \ReflectionProperty> */
    private array $properties = [];

    /** @var array<string, \ReflectionMethod> */
    private array $methods = [];

    /** @var array<string, mixed> */
    private array $defaults = [];

    /**
     * @param \ReflectionClass<Job> $class
     * @param list<string> $payloadFields The constructor's parameters, which are never settings.
     */
    public function __construct(private readonly \ReflectionClass $class, array $payloadFields)
    {
        foreach ($class->getProperties() as $property) {
            if (!in_array($property->name, $payloadFields, true)) {
                $this->addProperty($property);
            }
        }
        foreach ($class->getMethods(\ReflectionMethod::IS_PUBLIC) as $method) {
            $this->rejectUnsupportedMember($method->name);
            if (isset(self::METHODS[$method->name]) && $method->getNumberOfRequiredParameters() === 0) {
                $this->methods[self::METHODS[$method->name]] = $method;
            }
        }
    }

    /** @return array<string, mixed> The handler settings for the `ready` message. */
    public function getHandlerSettings(): array
    {
        $settings = array_diff_key($this->defaults, ['delay' => true, 'priority' => true]);
        foreach ($this->methods as $name => $method) {
            try {
                $settings[$name] ??= $method->invoke($this->class->newInstanceWithoutConstructor());
            } catch (\Error) {
                // The method reads the payload, so its value applies only through getJobOptions().
            }
        }
        return $settings;
    }

    /** @return array<string, mixed> The options of $job, except those equal to the handler settings. */
    public function getJobOptions(Job $job): array
    {
        $options = [];
        foreach ($this->properties as $property) {
            $name = self::PROPERTIES[$property->name] ?? self::PUBLIC_PROPERTIES[$property->name];
            $value = $property->isInitialized($job) ? $property->getValue($job) : null;
            $isAnnounced = $value === ($this->defaults[$name] ?? null)
                && !in_array($name, ['queue', 'delay', 'priority'], true);
            if ($value === null || $isAnnounced) {
                continue;
            }
            if (in_array($name, self::JOB_OPTIONS, true)) {
                $options[$name] = $value;
            } elseif (isset($this->defaults[$name])) {
                throw new \LogicException("{$this->class->name}::\$$property->name cannot differ between jobs");
            }
        }
        foreach ($this->methods as $name => $method) {
            $options[$name] ??= $method->invoke($job);
        }
        return $options;
    }

    private function addProperty(\ReflectionProperty $property): void
    {
        $value = $property->getDefaultValue();
        if ($property->isPublic() && $value !== null) {
            $this->rejectUnsupportedMember($property->name);
        }
        $name = self::PROPERTIES[$property->name]
            ?? ($property->isPublic() ? self::PUBLIC_PROPERTIES[$property->name] ?? null : null);
        if ($name === null) {
            return;
        }
        // A private property without a default is an ordinary field.
        if ($value !== null || !$property->isPrivate()) {
            $this->properties[$property->name] = $property;
        }
        if ($value !== null && ($this->defaults[$name] ??= $value) !== $value) {
            throw new \LogicException("{$this->class->name} has two different values for $name");
        }
    }

    private function rejectUnsupportedMember(string $member): void
    {
        if ($equivalent = self::UNSUPPORTED[$member] ?? null) {
            throw new \LogicException("{$this->class->name}::$member is not supported; use $equivalent");
        }
    }
}
