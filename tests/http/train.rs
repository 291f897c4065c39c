//! `taod train`, `taod predict` and `taod example`, with a stand-in for the trainers' interpreter.

use std::{fs, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStderr},
};

use crate::{
    cli::{Outcome, fails, outcome, run, run_json, taod, write},
    support::{labelled::with_stand_in_trainers, *},
};

async fn server_with_pets() -> Server {
    let server = with_stand_in_trainers("").await;
    server.example("pets", "classification", 30);
    server
}

fn read(server: &Server, name: &str) -> String {
    fs::read_to_string(server.site.path(name)).unwrap().trim_end().to_owned()
}

async fn count(server: &Server, things: &str) -> usize {
    server.get(things).await.json()[things].as_array().unwrap().len()
}

fn start(server: &Server, arguments: &str) -> (Child, Lines<BufReader<ChildStderr>>) {
    let mut child = taod(server, arguments).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let lines = BufReader::new(child.stderr.take().unwrap()).lines();
    (child, lines)
}

async fn says(lines: &mut Lines<BufReader<ChildStderr>>, words: &str) {
    let mut said = String::new();
    while !said.contains(words) {
        let line = tokio::time::timeout(DEADLINE, lines.next_line()).await.ok().and_then(Result::unwrap);
        said += &line.unwrap_or_else(|| panic!("expected {words:?} in: {said}"));
    }
}

#[tokio::test]
async fn one_command_turns_the_example_into_a_models_files_and_the_same_again_does_nothing() {
    let server = with_stand_in_trainers("").await;
    // As after `taod serve` in the same folder.
    write(&server, "taod-data/admin.key", ADMIN_KEY);
    let Outcome { code, out, err } = outcome(taod(&server, "train --example").env_remove("TAOD_KEY")).await;
    assert_eq!(code, 0, "{err}");
    assert!(
        err.contains("240 labelled images") && err.contains("warning: The model is no better than guessing."),
        "{err}"
    );
    assert!(
        out.contains("accuracy  0.75\nmacro_f1  0.5\nSaved in taod-results/shapes: labels.txt, model.onnx"),
        "{out}"
    );

    let again = run_json(&server, "train --example").await;
    assert_eq!(again["metrics"], json!({"accuracy": 0.75, "macro_f1": 0.5}));
    assert_eq!(again["output"], "taod-results/shapes");
    assert_eq!(read(&server, "taod-results/shapes/model.onnx"), again["jobs"]["train"]);
    for name in ["labels.txt", "results.json", "confusion.png", "mistakes/1.png"] {
        assert!(server.site.path("taod-results/shapes").join(name).is_file(), "{name}");
    }
    assert_eq!(
        [count(&server, "datasets").await, count(&server, "models").await, count(&server, "jobs").await],
        [1, 1, 3]
    );
    for (action, gpus) in [("train", 1), ("evaluate", 1), ("export", 0)] {
        let job = server.job(&again["jobs"][action]).await;
        assert_eq!((&job["gpus"], &job["model"]), (&json!(gpus), &again["model"]), "{action}");
    }
}

#[tokio::test]
async fn the_labels_choose_the_network() {
    let server = with_stand_in_trainers("").await;
    for (task, network) in [("detection", "detection_torch"), ("semantic_segmentation", "segmentation_torch")] {
        server.example(task, task, 30);
        let made = run_json(&server, &format!("train {task}")).await;
        assert_eq!(server.get(&format!("models/{}", id(&made["model"]))).await.json()["network"], network);
        let labels = &server.get(&format!("datasets/{}/summary", id(&made["dataset"]))).await.json()["labels"];
        assert_eq!((&labels["images"], &labels["problems"]), (&json!(30), &json!([])), "{labels}");
        assert!(labels["classes"]["triangle"].as_u64() >= Some(10), "{labels}");
    }
    fails(&mut taod(&server, "train detection --network rtdetr --task segmentation"), "rtdetr is for detection").await;
    fails(&mut taod(&server, "train detection --network ocrnet"), "reads data of type ocrnet").await;
}

#[tokio::test]
async fn it_says_why_it_waits_and_after_ctrl_c_the_same_command_picks_the_work_up() {
    let server = server_with_pets().await;
    server.reaches(&server.submit(server.gated("free", 2)).await, "running").await;
    ["hold-setup", "hold"].iter().for_each(|cue| write(&server, cue, ""));
    let (mut first, mut lines) = start(&server, "train pets");
    says(&mut lines, "waiting: ").await;
    server.open("free");
    says(&mut lines, "Installing PyTorch").await;
    fs::remove_file(server.site.path("hold-setup")).unwrap();
    says(&mut lines, "epoch 1/2, 0:00:07 left, val_accuracy 0.5").await;
    kill_process(Pid::from_raw(first.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    says(&mut lines, "the work goes on").await;
    assert_eq!(first.wait().await.unwrap().code(), Some(130));

    let (mut second, mut lines) = start(&server, "train pets");
    says(&mut lines, "epoch 1/2").await;
    fs::remove_file(server.site.path("hold")).unwrap();
    assert!(second.wait().await.unwrap().success());
    assert_eq!(count(&server, "jobs").await, 4);
    assert_eq!(server.job(&json!(read(&server, "taod-results/pets/model.onnx"))).await["attempts"], 1);
}

#[tokio::test]
async fn a_failure_shows_its_cause_and_the_same_command_goes_on() {
    let server = server_with_pets().await;
    write(&server, "fail", "");
    let Outcome { code, err, .. } = outcome(&mut taod(&server, "train pets")).await;
    assert!(code == 1 && err.contains("cause: cuda-oom") && err.contains("batch"), "{err}");
    fails(&mut taod(&server, "predict pets pets"), "is not finished").await;
    fs::remove_file(server.site.path("fail")).unwrap();
    let made = run_json(&server, "train pets").await;
    assert_eq!(
        (server.job(&made["jobs"]["train"]).await["attempts"].clone(), count(&server, "jobs").await),
        (json!(2), 3)
    );
}

#[tokio::test]
async fn changed_files_or_settings_make_another_model_and_nothing_is_overwritten() {
    let server = server_with_pets().await;
    // A slip does not use up the name.
    fails(&mut taod(&server, "train pets --set train.epochs=2"), "train.num_epochs").await;
    let first = run_json(&server, "train pets").await;
    let longer = run_json(&server, "train pets --set train.num_epochs=9").await;
    assert_eq!((&longer["output"], &longer["dataset"]), (&json!("taod-results/pets-2"), &first["dataset"]));
    assert_eq!(server.job(&longer["jobs"]["train"]).await["work"]["spec"]["train"]["num_epochs"], 9);
    server.rename("pets/circle/0000.png", "pets/square/0000.png");
    let relabelled = run_json(&server, "train pets").await;
    assert!(relabelled["output"] == "taod-results/pets-3" && relabelled["dataset"] != first["dataset"]);
    assert_eq!(read(&server, "taod-results/pets/model.onnx"), first["jobs"]["train"]);

    write(&server, "taod-results/pets-3/labels.txt", "mine");
    fails(&mut taod(&server, "train pets"), "labels.txt is there already").await;
    assert_eq!(read(&server, "taod-results/pets-3/labels.txt"), "mine");
    fails(&mut taod(&server, "train pets --name new -o taod-results/pets"), "model.onnx is there already").await;
    fails(&mut taod(&server, "train pets -o pets/out"), "inside the folder of images").await;
    fails(&mut taod(&server, "example pets"), "holds other files").await;
    assert_eq!(count(&server, "jobs").await, 9);

    // Its own results, inside the folder, are no change.
    let inside =
        async || crate::cli::succeeds(taod(&server, "train . --json").current_dir(server.site.path("pets"))).await;
    assert_eq!(inside().await, inside().await);
}

#[tokio::test]
async fn what_cannot_be_learnt_from_is_refused_and_leaves_nothing() {
    let server = server_with_pets().await;
    server.rename("pets/circle", "alone/circle");
    fails(&mut taod(&server, "train alone"), "one class").await;
    assert_eq!([count(&server, "datasets").await, count(&server, "models").await], [0, 0]);
    fails(taod(&server, "train pets").env_remove("TAOD_KEY"), "`taod serve`").await;
}

#[tokio::test]
async fn with_no_server_it_says_how_to_start_one() {
    let mut server = Server::start().await;
    server.kill();
    fails(&mut taod(&server, "train --example"), "Start a server with `taod serve`").await;
}

#[tokio::test]
async fn predict_takes_a_folder_an_archive_or_one_image_and_leaves_the_model_as_it_is() {
    let server = server_with_pets().await;
    let made = run_json(&server, "train pets --set device=cpu").await;
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_path_with_name(server.site.path("pets/square/0001.png"), "packed.png").unwrap();
    write(&server, "some.tar", archive.into_inner().unwrap());
    server.rename("pets/circle", "new");
    for (path, name, rows) in [("new", "new", 10), ("some.tar", "some", 1), ("new/0003.png", "0003", 1)] {
        let folder = format!("taod-results/pets/predictions/{name}");
        assert_eq!(run(&server, &format!("predict pets {path}")).await, format!("Saved in {folder}: result.csv"));
        assert_eq!(read(&server, &format!("{folder}/result.csv")).lines().count(), rows, "{path}");
    }
    let again = run_json(&server, "predict pets new").await;
    assert_eq!(server.job(&again["jobs"]["inference"]).await["after"], made["jobs"]["train"]);
    assert_eq!(server.get(&format!("models/{}", id(&made["model"]))).await.json()["inference_dataset"], Value::Null);
    let jobs = server.get("jobs").await.json();
    assert_eq!(
        jobs["jobs"].as_array().unwrap().iter().map(|job| job["gpus"].clone()).collect::<Value>(),
        json!([0, 0, 0, 0, 0, 0])
    );
}

#[tokio::test]
async fn one_of_nvidias_networks_may_be_named() {
    let server = server_with_pets().await;
    let made = run_json(&server, "train pets --network classification_pyt --set train.num_epochs=1").await;
    assert!(server.site.path("taod-results/pets/model.onnx").is_file());
    assert_eq!(read(&server, "taod-results/pets/labels.txt"), "circle\nsquare\ntriangle");
    assert!(!made["metrics"].as_object().unwrap().is_empty(), "{made}");
}

#[tokio::test]
async fn predict_names_the_images_that_it_left_out() {
    let server = server_with_pets().await;
    run(&server, "train pets").await;
    server.rename("pets/circle", "new");
    ["new/notes.jpg", "new/phone.HEIC"].iter().for_each(|name| write(&server, name, "x"));
    write(&server, "unreadable.json", r#"[{"image": "0003.png", "problem": "OSError: broken data stream"}]"#);
    let Outcome { code, err, .. } = outcome(&mut taod(&server, "predict pets new")).await;
    for words in ["no prediction for 3 images", "notes.jpg: the image cannot", "phone.HEIC: ", "0003.png: OSError"] {
        assert!(code == 0 && err.contains(words), "{err}");
    }
    assert_eq!(run_json(&server, "predict pets new").await["left_out"][2]["image"], "0003.png");
}

#[tokio::test]
async fn a_slip_in_the_options_queues_nothing() {
    let server = server_with_pets().await;
    fails(&mut taod(&server, "train pets --task detection"), "class_folders; leave out --task to").await;
    for key in ["export.foo", "evaluate.foo"] {
        fails(&mut taod(&server, &format!("train pets --set {key}=1")), key).await;
    }
    assert_eq!([count(&server, "models").await, count(&server, "jobs").await], [0, 0]);
    let made = run_json(&server, "train pets --set evaluate.split=all").await;
    assert_eq!(server.job(&made["jobs"]["evaluate"]).await["work"]["spec"]["evaluate"]["split"], "all");
    run(&server, "train pets --network classification_pyt --set export.opset_version=16").await;
}
