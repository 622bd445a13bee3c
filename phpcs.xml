<?xml version="1.0"?>
<ruleset name="Shiftboss">
    <file>worker/php</file>
    <file>examples</file>
    <file>tests</file>
    <arg name="extensions" value="php"/>
    <rule ref="PSR12"/>
    <!-- Examples and fixtures mix declarations and side effects in one file. -->
    <rule ref="PSR1">
        <exclude-pattern>examples/*</exclude-pattern>
        <exclude-pattern>tests/*</exclude-pattern>
    </rule>
</ruleset>
