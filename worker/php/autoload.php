<?php

// The class autoloader for projects that do not use Composer.

declare(strict_types=1);

spl_autoload_register(static function (string $class): void {
    $file = __DIR__ . '/src/' . substr($class, strlen('Shiftboss\\')) . '.php';
    if (str_starts_with($class, 'Shiftboss\\') && is_file($file)) {
        require $file;
    }
});
