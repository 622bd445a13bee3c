-- See ../postgres/002_declarations.sql for the columns.

ALTER TABLE @jobs ADD COLUMN explicit_queue INTEGER;
ALTER TABLE @jobs ADD COLUMN branch TEXT;

CREATE TABLE @declarations (
    id         INTEGER PRIMARY KEY,
    expires_at INTEGER NOT NULL,
    holder     TEXT NOT NULL,
    document   TEXT NOT NULL
);

DELETE FROM @receipts WHERE job_id NOT IN (SELECT id FROM @jobs);

ALTER TABLE @receipts ADD COLUMN size INTEGER NOT NULL DEFAULT 1;
