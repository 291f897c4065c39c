-- Lets the database order, count and page the lists of jobs, models and datasets.

-- `updated_at` repeats the last field of each row's JSON. Unlike other times it is RFC 3339 text, always of 27
-- characters: that sorts as the times do, and both databases can cut it from the rows that exist.
ALTER TABLE jobs ADD COLUMN updated_at TEXT NOT NULL DEFAULT '';
UPDATE jobs SET updated_at = substr(status, length(status) - 28, 27);
ALTER TABLE models ADD COLUMN updated_at TEXT NOT NULL DEFAULT '';
UPDATE models SET updated_at = substr(body, length(body) - 28, 27);
ALTER TABLE datasets ADD COLUMN updated_at TEXT NOT NULL DEFAULT '';
UPDATE datasets SET updated_at = substr(body, length(body) - 28, 27);

-- Only the two times follow this field, so a label of the same name is not taken for it.
ALTER TABLE models ADD COLUMN published BIGINT NOT NULL DEFAULT 0;
UPDATE models SET published = 1 WHERE substr(body, length(body) - 120, 120) LIKE '%"published":true,"created_at":%';

-- A small summary of what the job has reported, so that a list need not read its status file.
ALTER TABLE jobs ADD COLUMN progress TEXT;

-- Each index also holds the columns that say who may see a row, so a count reads no rows.
CREATE INDEX jobs_by_change ON jobs (updated_at, id) WHERE search_id IS NULL;
CREATE INDEX jobs_by_owner_and_change ON jobs (owner_id, updated_at, id) WHERE search_id IS NULL;
CREATE INDEX jobs_by_model_and_change ON jobs (model_id, updated_at, id, owner_id)
    WHERE model_id IS NOT NULL AND search_id IS NULL;
CREATE INDEX models_by_age ON models (created_at, id, owner_id, public);
CREATE INDEX models_by_change ON models (updated_at, id, owner_id, public);
CREATE INDEX models_published ON models (created_at, id) WHERE published = 1;
CREATE INDEX datasets_by_age ON datasets (created_at, id, owner_id, public);
CREATE INDEX datasets_by_change ON datasets (updated_at, id, owner_id, public);
