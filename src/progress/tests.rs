use std::io::Write;

use proptest::prelude::*;

use super::{cache::MAX_LINE_BYTES, curve::MAX_POINTS, *};
use crate::domain::ids::JobId;

fn folded(lines: &str) -> Progress {
    let mut progress = Progress::default();
    for line in lines.lines() {
        progress.fold(line.as_bytes());
    }
    progress
}

fn pairs(points: &[Point]) -> Vec<(i64, f64)> {
    points.iter().map(|point| (point.x, point.value)).collect()
}

#[test]
fn a_validation_reported_before_its_epoch_is_filed_under_that_epoch() {
    let progress = folded(
        r#"{"status": "STARTED", "message": "Starting"}
        {"kpi": {"acc": 0.5}}
        {"epoch": 0, "step": 23, "max_epoch": 2, "eta": "0:00:07", "kpi": {"acc": 0.5}}
        {"kpi": {"acc": 0.9}}
        {"epoch": 1, "kpi": {"acc": 0.9}}
        {"epoch": 2, "kpi": {"acc": 0.9}}
        {"status": "RUNNING", "kpi": {"train_loss": 1.4}}"#,
    );
    assert_eq!(pairs(&progress.kpi["acc"].points), [(0, 0.5), (1, 0.9), (2, 0.9)]);
    assert_eq!(pairs(&progress.kpi["train_loss"].points), [(2, 1.4)]);
    assert_eq!(progress.best_epoch("acc", Goal::Max), Some(1));
    assert_eq!(progress.best_epoch("acc", Goal::Min), Some(0));
    assert_eq!((progress.max_epoch, progress.message.as_deref()), (Some(2), Some("Starting")));
}

#[test]
fn without_epochs_a_curve_runs_by_step_or_by_line() {
    let by_step = folded("{\"step\": 10, \"kpi\": {\"a\": 1}}\n{\"step\": 20, \"kpi\": {\"a\": 2}}");
    assert_eq!((by_step.kpi["a"].axis, pairs(&by_step.kpi["a"].points)), (Axis::Step, vec![(10, 1.0), (20, 2.0)]));
    let by_line = folded("{\"kpi\": {\"a\": 3}}\n{\"kpi\": {\"a\": 3}}\n{\"kpi\": {\"a\": 1}}");
    assert_eq!(pairs(&by_line.kpi["a"].points), [(0, 3.0), (1, 3.0), (2, 1.0)]);
    assert_eq!(pairs(&by_line.kpi["a"].by_epoch()), [(-1, 1.0)]);
    assert_eq!(by_line.best_epoch("a", Goal::Min), None);
}

#[test]
fn numbers_come_in_every_form_that_trainers_write() {
    let progress = folded(
        r#"{"epoch": "1", "kpi": {"a": "0.25", "b": {"value": 2}, "c": [1]}, "categorical": {"ap": {"car": 0.5, "bus": NaN}}}
        {"epoch": 2, "message": "loss is \"NaN\\", "kpi": {"a": NaN, "b": 3}, "graphical": {"loss": -Infinity}}
        {"epoch": 3, "mode": "train", "kpi": {"b": 4}}"#,
    );
    assert_eq!((pairs(&progress.kpi["a"].points), progress.kpi["a"].latest), (vec![(1, 0.25)], None));
    assert_eq!(pairs(&progress.kpi["b"].points), [(1, 2.0), (2, 3.0)]);
    assert!(progress.graphical["loss"].points.is_empty() && !progress.kpi.contains_key("c"));
    assert_eq!(progress.message.as_deref(), Some("loss is \"NaN\\"));
    assert_eq!(progress.categorical["ap"], BTreeMap::from([("car".to_owned(), 0.5)]));
}

#[test]
fn a_long_run_is_thinned_evenly_and_keeps_its_best() {
    let mut progress = Progress::default();
    for step in 0..20_000 {
        let loss = if step == 777 { -1 } else { step % 10 };
        progress.fold(format!(r#"{{"step": {step}, "kpi": {{"loss": {loss}, "once{step}": 1}}}}"#).as_bytes());
    }
    let points = &progress.kpi["loss"].points;
    assert!(points.len() <= MAX_POINTS && points.windows(2).all(|pair| pair[1].x - pair[0].x <= 64));
    assert_eq!(progress.kpi["loss"].best(Goal::Min), Some(Point { x: 777, value: -1.0 }));
    assert_eq!(progress.kpi.len(), MAX_METRICS);
}

#[test]
fn a_file_is_read_through_half_lines_rubbish_and_rewrites() {
    let (cache, job) = (Cache::default(), JobId::random());
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_owned();
    let read = || pairs(&cache.read(job, std::fs::File::open(&path).unwrap()).unwrap().kpi["a"].points);
    file.write_all(b"\xff\x00rubbish\n[1]\n{\"kpi\": {\"a\": 1}}\n{\"kpi\": {\"a\"").unwrap();
    assert_eq!(read(), [(0, 1.0)]);
    file.write_all(b": 2}}").unwrap();
    assert_eq!(read(), [(0, 1.0), (1, 2.0)]);
    write!(file, "\r\n{}\n{{\"kpi\": {{\"a\": 3}}}}\n", "[".repeat(2 * MAX_LINE_BYTES as usize)).unwrap();
    assert_eq!(read(), [(0, 1.0), (1, 2.0), (2, 3.0)]);
    for value in [7.0, 8.0] {
        std::fs::write(&path, format!("{{\"kpi\": {{\"a\": {value}}}}}\n")).unwrap();
        assert_eq!(read(), [(0, value)]);
    }
}

/// Close enough to a status line to get past the JSON parser more often than not.
fn near_status_line() -> impl Strategy<Value = String> {
    let number =
        r#"(-?[0-9]|[1-9][0-9]{0,20}|1e-?[0-9]{1,3}|NaN|-?Infinity|null|"(nan|inf| 7 |é|\\)"|\{"value": 3\}|\[\])"#;
    let metrics = format!(r#"\{{"[ab]": {number}(, "[bc]": {number})?\}}"#);
    let field = format!(
        r#"("(epoch|step|cur_iter|message|eta)": {number}|"(kpi|graphical)": {metrics}|"categorical": \{{"[ab]": {metrics}\}})"#
    );
    proptest::string::string_regex(&format!(r"\{{{field}(, {field}){{0,3}}\}}|.{{0,20}}")).unwrap()
}

proptest! {
    #[test]
    fn any_lines_give_ordered_finite_curves(lines in proptest::collection::vec(near_status_line(), 0..20)) {
        let progress = folded(&lines.join("\n"));
        for curve in progress.kpi.values().chain(progress.graphical.values()) {
            prop_assert!(curve.points.is_sorted_by(|a, b| a.x < b.x), "{curve:?}");
            prop_assert!(curve.points.iter().all(|point| point.value.is_finite() && point.x >= -1));
            prop_assert_eq!(curve.best(Goal::Max).is_some(), !curve.points.is_empty());
        }
        prop_assert!(progress.categorical.values().flat_map(BTreeMap::values).all(|value| value.is_finite()));
    }
}
