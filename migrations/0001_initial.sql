-- One schema for SQLite and Postgres: ids and JSON are TEXT, times are microseconds, flags are 0 or 1.

CREATE TABLE installation (
    singleton BIGINT PRIMARY KEY CHECK (singleton = 1),
    id TEXT NOT NULL
);

CREATE TABLE users (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    admin BIGINT NOT NULL,
    trusted BIGINT NOT NULL,
    disabled BIGINT NOT NULL,
    max_gpus BIGINT,
    max_queued BIGINT,
    created_at BIGINT NOT NULL
);

-- Keys, and the login tokens traded for them. A revoked row stays, so that its secret can never come back.
CREATE TABLE keys (
    id TEXT PRIMARY KEY,
    user_id TEXT NOT NULL REFERENCES users,
    hash TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    traded_for TEXT REFERENCES keys,
    tao_release TEXT,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT
);
CREATE INDEX keys_by_user ON keys (user_id);

CREATE TABLE datasets (
    id TEXT PRIMARY KEY,
    owner_id TEXT NOT NULL REFERENCES users,
    public BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX datasets_by_owner ON datasets (owner_id);

-- Data on its way into a dataset. Jobs that use the dataset wait while a row exists.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    dataset_id TEXT NOT NULL REFERENCES datasets
);

-- A dataset that is being filled from its source, or could not be. Its jobs wait, or fail, while a row exists.
CREATE TABLE pulls (
    dataset_id TEXT PRIMARY KEY REFERENCES datasets,
    failed BIGINT NOT NULL,
    pull TEXT NOT NULL
);

CREATE TABLE workspaces (
    id TEXT PRIMARY KEY,
    owner_id TEXT NOT NULL REFERENCES users,
    created_at BIGINT NOT NULL,
    body TEXT NOT NULL
);

CREATE TABLE models (
    id TEXT PRIMARY KEY,
    owner_id TEXT NOT NULL REFERENCES users,
    public BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX models_by_owner ON models (owner_id);

CREATE TABLE model_datasets (
    model_id TEXT NOT NULL REFERENCES models ON DELETE CASCADE,
    dataset_id TEXT NOT NULL REFERENCES datasets,
    PRIMARY KEY (model_id, dataset_id)
);
CREATE INDEX model_datasets_by_dataset ON model_datasets (dataset_id);

-- The subject is a model or a dataset.
CREATE TABLE saved_specs (
    subject_id TEXT NOT NULL,
    action TEXT NOT NULL,
    spec TEXT NOT NULL,
    PRIMARY KEY (subject_id, action)
);

CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    owner_id TEXT NOT NULL REFERENCES users,
    name TEXT NOT NULL,
    description TEXT NOT NULL,
    model_id TEXT REFERENCES models,
    dataset_id TEXT REFERENCES datasets,
    action TEXT,
    -- No foreign key: an ended job outlives its parent.
    parent_id TEXT,
    pool TEXT NOT NULL,
    priority BIGINT NOT NULL,
    resources TEXT NOT NULL,
    retries BIGINT NOT NULL,
    status_files TEXT NOT NULL,
    -- A search's settings; such a job is never queued for an executor.
    search TEXT,
    -- A trial's search, and its place in it.
    search_id TEXT,
    trial TEXT,
    idempotency_key TEXT,
    request_hash TEXT,
    created_at BIGINT NOT NULL,
    -- The rest changes only through the lifecycle. `state` and `attempt_id` repeat `status` for the indexes.
    status TEXT NOT NULL,
    state TEXT NOT NULL,
    attempt_id TEXT,
    -- When it ended, for as long as it has its results.
    results_since BIGINT,
    revision BIGINT NOT NULL
);
CREATE INDEX jobs_by_age ON jobs (created_at, id);
CREATE INDEX jobs_by_owner ON jobs (owner_id, created_at, id);
CREATE INDEX jobs_by_state ON jobs (state, pool);
CREATE INDEX jobs_by_results_age ON jobs (results_since) WHERE results_since IS NOT NULL;
CREATE INDEX jobs_by_model ON jobs (model_id) WHERE model_id IS NOT NULL;
CREATE INDEX jobs_by_dataset ON jobs (dataset_id) WHERE dataset_id IS NOT NULL;
CREATE INDEX jobs_by_parent ON jobs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX searches_open ON jobs (id) WHERE search IS NOT NULL AND results_since IS NULL;
CREATE INDEX jobs_by_search ON jobs (search_id) WHERE search_id IS NOT NULL;
CREATE UNIQUE INDEX jobs_by_idempotency_key ON jobs (idempotency_key) WHERE idempotency_key IS NOT NULL;

-- What a job runs. Apart from `jobs` because a spec is large and lists do not need it.
CREATE TABLE job_work (
    job_id TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    work TEXT NOT NULL
);

CREATE TABLE job_datasets (
    job_id TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    dataset_id TEXT NOT NULL,
    PRIMARY KEY (job_id, dataset_id)
);
CREATE INDEX job_datasets_by_dataset ON job_datasets (dataset_id);

-- Jobs that start from pretrained weights. One waits until it is `answered`.
CREATE TABLE job_weights (
    job_id TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    models TEXT NOT NULL,
    answered BIGINT NOT NULL,
    problem TEXT
);
CREATE INDEX job_weights_wanted ON job_weights (answered);

CREATE TABLE events (
    job_id TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    revision BIGINT NOT NULL,
    at BIGINT NOT NULL,
    state TEXT NOT NULL,
    message TEXT NOT NULL,
    PRIMARY KEY (job_id, revision)
);

-- No foreign key to `jobs`: deleting a job does not erase the GPU time that it used.
CREATE TABLE attempts (
    id TEXT PRIMARY KEY,
    job_id TEXT NOT NULL,
    number BIGINT NOT NULL,
    owner_id TEXT NOT NULL,
    pool TEXT NOT NULL,
    nodes BIGINT NOT NULL,
    total_gpus BIGINT NOT NULL,
    devices TEXT NOT NULL,
    log_offset BIGINT NOT NULL,
    status_offset BIGINT NOT NULL,
    started_at BIGINT,
    ended_at BIGINT,
    outcome TEXT,
    cleaned BIGINT NOT NULL,
    UNIQUE (job_id, number)
);
CREATE INDEX attempts_open ON attempts (pool) WHERE cleaned = 0;
CREATE INDEX attempts_with_gpus ON attempts (ended_at) WHERE total_gpus > 0;

-- Keyed by host rather than pool, so that two pools that list one GPU cannot both give it out.
CREATE TABLE gpu_claims (
    host TEXT NOT NULL,
    device TEXT NOT NULL,
    attempt_id TEXT NOT NULL REFERENCES attempts,
    PRIMARY KEY (host, device)
);

-- What each pool's scheduler last saw, for the replicas that do not schedule it.
CREATE TABLE pools (
    name TEXT PRIMARY KEY,
    report TEXT NOT NULL
);

-- An empty device drains the whole pool.
CREATE TABLE drains (
    pool TEXT NOT NULL,
    device TEXT NOT NULL,
    reason TEXT NOT NULL,
    PRIMARY KEY (pool, device)
);

CREATE TABLE leases (
    name TEXT PRIMARY KEY,
    holder TEXT NOT NULL,
    epoch BIGINT NOT NULL,
    beat BIGINT NOT NULL
);

-- Folders of deleted objects, relative to the data folder, until they are really gone.
CREATE TABLE trash (
    path TEXT PRIMARY KEY
);
