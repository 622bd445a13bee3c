-- See ../postgres/002_declarations.sql for the columns. Each statement autocommits, so each must be
-- idempotent. MySQL cannot add a column conditionally, so the store omits the ALTER if it was applied.

ALTER TABLE @jobs ADD COLUMN explicit_queue bigint, ADD COLUMN branch longtext;

CREATE TABLE IF NOT EXISTS @declarations (
    id         bigint PRIMARY KEY,
    expires_at bigint NOT NULL,
    holder     longtext NOT NULL,
    document   longtext NOT NULL
) ENGINE InnoDB CHARSET utf8mb4 COLLATE utf8mb4_bin;

DELETE @receipts FROM @receipts LEFT JOIN @jobs AS job ON job.id = job_id WHERE job.id IS NULL;

ALTER TABLE @receipts ADD COLUMN size bigint NOT NULL DEFAULT 1;
