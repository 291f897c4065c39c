//! Requests as people first write them: each is taken, or refused with what to write.

use crate::{
    cli::*,
    support::{bucket::*, *},
};

#[tokio::test]
async fn every_list_filters_by_name_and_refuses_what_it_does_not_know() {
    let server = Server::start().await;
    let keys = format!("users/{}/keys", server.user_id().await);
    for name in ["pets", "other"] {
        let named = json!({"name": name});
        for route in ["datasets", "workspaces", "users", &keys] {
            server.post(route, named.clone()).await.json();
        }
        server.post("models", with(named.clone(), json!({"network": "dino"}))).await.json();
        server.run(with(script("true"), named)).await;
    }
    let own = ["datasets", "workspaces", "users", &keys, "models", "jobs"].map(|route| (route, "pets"));
    for (route, name) in own.into_iter().chain([("pools", "local"), ("networks", "dino")]) {
        let names = async |name: &str| -> Vec<Value> {
            let reply = server.get(&format!("{route}?name={name}")).await.json();
            let items = reply[route.rsplit('/').next().unwrap()].as_array().unwrap();
            items.iter().map(|item| item["name"].clone()).collect()
        };
        assert_eq!(names(name).await, [name], "{route}");
        assert!(names("pet").await.is_empty(), "{route}");
        server.get(&format!("{route}?nmae=pets")).await.refused(400, &["`nmae`", "`name`"]);
    }
    let job = server.run(script("mkdir in; touch in/a in/ab b")).await;
    let data = server.dataset(json!({}), tar_gz(&[("in/a", ""), ("in/ab", ""), ("b", "")])).await;
    for files in [format!("jobs/{}/files", id(&job)), format!("datasets/{}/files", id(&data))] {
        for query in ["name=a", "name=in/a&limit=1"] {
            let list = server.get(&format!("{files}?{query}")).await.json();
            let found = list["files"].as_array().unwrap();
            assert!(found.len() == 1 && found[0]["path"] == "in/a" && list["next"].is_null(), "{list}");
        }
        server.get(&format!("{files}?path=a")).await.refused(400, &["`path`", "`name`"]);
    }
    server.get(&format!("jobs/{}/events?name=a", id(&job))).await.refused(400, &["`name`"]);
    assert_eq!(server.get("models?built_in=true&name=nosuch").await.json()["models"], json!([]));

    let newer = server.post("datasets", json!({"name": "pets"})).await.json();
    let first = server.get("datasets?name=pets&limit=1").await.json();
    let second = server.get(&format!("datasets?name=pets&limit=1&cursor={}", id(&first["next"]))).await.json();
    assert_eq!((&first["datasets"][0]["id"], &second["datasets"][0]["name"]), (&newer["id"], &json!("pets")));
    assert!(second["next"].is_null());
}

#[tokio::test]
async fn times_take_units_and_variables_take_numbers() {
    let server = Server::start().await;
    let fields = json!({
        "command": ["sh", "-c", "echo $0 $SEED $RATE $ON", 5], "env": {"SEED": 2, "RATE": 0.5, "ON": true},
        "time_limit": "1h30m", "stop_grace": "90",
    });
    let job = server.submit(fields).await;
    let job = server.get(&format!("jobs/{}?wait=2m", id(&job))).await.json();
    assert_eq!((server.log(&job).await.as_str(), &job["time_limit"]), ("5 2 0.5 true\n", &json!(5400.0)));
    for (route, fields) in [("datasets", json!({})), ("models", json!({"network": "dino"}))] {
        assert_eq!(server.post(route, with(fields, json!({"env": {"N": 3}}))).await.json()["env"], json!({"N": "3"}));
    }
}

#[tokio::test]
async fn a_refusal_says_what_to_write() {
    let server = Server::start().await;
    for (fields, words) in [
        (json!({"command": "python train.py"}), ["`command`", r#"["python", "train.py"]"#]),
        (json!({"time_limit": "two hours"}), ["`time_limit`", "\"2h\""]),
        (json!({"time_limit": -1}), ["`time_limit`", "from 0"]),
        (json!({"env": {"A": [1]}}), ["`env.A`", "a number"]),
        (json!({"after": "1a2b3c4d"}), ["`after`: \"1a2b3c4d\" is not an id", "?name="]),
        (json!({"datasets": {"data": "pets"}}), ["`datasets.data`: \"pets\" is not an id", "?name="]),
    ] {
        server.post("jobs", with(script("true"), fields)).await.refused(400, &words);
    }
    for route in ["jobs/pets", "datasets/pets/files", "jobs?model=pets"] {
        server.get(route).await.refused(400, &["\"pets\" is not an id", "?name="]);
    }
}

#[tokio::test]
async fn a_hint_names_a_key_only_if_one_is_near() {
    let server = Server::start().await;
    let model = server.classification_model(json!({"network": "classification_timm"})).await;
    for (name, near) in [
        ("gradient_clip", None),
        ("xy", None),
        ("sead", Some("train.seed")),
        ("decay", Some("train.weight_decay")),
        ("image_size", Some("dataset.image_size")),
    ] {
        let space = json!({format!("train.{name}"): {"options": [1]}});
        for fields in [json!({"spec": {"train": {name: 1}}}), json!({"search": {"space": space}})] {
            let reply = server.post("jobs", with(json!({"model": model["id"], "action": "train"}), fields)).await;
            reply.refused(400, &[name, near.unwrap_or_default()]);
            assert_eq!(reply.text().contains("nearest"), near.is_some(), "{}", reply.text());
        }
    }
}

#[tokio::test]
async fn a_saved_spec_cannot_bring_another_jobs_paths_unnoticed() {
    let server = Server::start().await;
    let saved = async |job: &Value| -> Value {
        serde_saphyr::from_str(&server.get(&format!("jobs/{}/files/spec.yaml", id(job))).await.text()).unwrap()
    };
    let model = server.classification_model(json!({"release": "6.26.3"})).await;
    let train = json!({"model": model["id"], "action": "train", "spec": {"train": {"num_epochs": 1}}});
    let first = server.run(train.clone()).await;
    let mut again = with(train, json!({"spec": saved(&first).await}));
    let second = server.run(again.clone()).await;

    let other = server.classification_model(json!({"release": "6.26.3"})).await;
    again["model"] = other["id"].clone();
    let refusal = server.post("jobs", again.clone()).await;
    refusal.refused(400, &["another job's data", "`dataset."]);
    for key in refusal.text().split('`').skip(1).step_by(2) {
        let (section, name) = key.rsplit_once('.').unwrap();
        let section = again["spec"].pointer_mut(&format!("/{}", section.replace('.', "/"))).unwrap();
        section.as_object_mut().unwrap().remove(name);
    }
    let given = saved(&server.run(again).await).await.to_string();
    assert!(given.contains(id(&other["eval_dataset"])) && !given.contains(id(&model["eval_dataset"])), "{given}");

    let export = saved(&server.run(json!({"action": "export", "after": first["id"]})).await).await;
    let request = json!({"action": "export", "after": second["id"], "spec": export});
    server.post("jobs", request).await.refused(400, &["`export.checkpoint`", "`export.onnx_file`"]);
    let named = json!({"export": {"checkpoint": export["export"]["checkpoint"]}});
    server.run(json!({"model": other["id"], "action": "export", "spec": named})).await;
}

#[tokio::test]
async fn usage_up_to_a_date_counts_that_day() {
    let server = Server::start().await;
    let job = server.run(with(script("true"), json!({"gpus": 1}))).await;
    let today = &job["ended_at"].as_str().unwrap()[..10];
    assert_eq!(
        run_json(&server, &format!("user usage --from {today} --to {today}")).await["usage"][0]["pool"],
        "local"
    );
    let exact = run_json(&server, "user usage --to 2026-01-31T12:00:00Z").await;
    assert!(exact["to"].as_str().unwrap().starts_with("2026-01-31T12:00"));
}

#[tokio::test]
async fn the_command_line_changes_models_datasets_and_workspaces() {
    let (storage, server) = Storage::start().await;
    let create = format!("workspaces create lab --bucket b --endpoint {}", storage.endpoint);
    fails(&mut taod(&server, &create), "set AWS_ACCESS_KEY_ID").await;
    let credentials = [("AWS_ACCESS_KEY_ID", SECRET), ("AWS_SECRET_ACCESS_KEY", SECRET)];
    let workspace = succeeds(taod(&server, &create).envs(credentials)).await;
    run(&server, "workspaces set lab --name bench").await;
    let list = run(&server, "workspaces").await;
    assert!(list.contains("bench") && list.ends_with("read and write"), "{list}");

    let model = server.classification_model(json!({"name": "pets", "env": {"A": "a", "B": "b"}})).await;
    let kind = json!({"name": "more", "type": "image_classification", "format": "classification_pyt"});
    let more = server.dataset(kind, classification_archive()).await;
    let options = "--eval more --inference none --workspace bench -e C=c --unset B --metric score --goal max";
    let changed = run_json(&server, &format!("models set pets {options}")).await;
    let expected = json!({
        "eval_dataset": more["id"], "inference_dataset": null, "workspace": workspace, "env": {"A": "a", "C": "c"},
        "metric": "score", "goal": "max", "updated_at": changed["updated_at"],
    });
    assert_eq!(changed, with(model, expected));
    fails(&mut taod(&server, "models set pets"), "nothing to change").await;
    assert_eq!(run_json(&server, "datasets set more --read-only").await["read_only"], true);

    assert_eq!(outcome(&mut taod(&server, "workspaces delete bench")).await.code, 1);
    run(&server, "models set pets --workspace none").await;
    run(&server, "workspaces delete bench").await;
    assert_eq!(run_json(&server, "workspaces").await["workspaces"], json!([]));
}
