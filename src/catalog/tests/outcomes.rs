use super::*;

const SUCCESS: &str = "{\"status\": \"SUCCESS\", \"kpi\": {\"loss\": NaN}}\n";
const FAILURE: &str = "{\"status\": \"FAILURE\", \"message\": \"no \\\"data\\\"\"}\n";

fn judge(release: &str, exit_code: i32, log: &[u8], status: &str) -> Result<(), String> {
    let network = CATALOG.network(release, if release == "3.22.02" { "ssd" } else { "dino" }).unwrap();
    network.action("train").unwrap().judge(exit_code, log, status.as_bytes())
}

#[test]
fn either_sign_of_success_is_enough() {
    assert_eq!(judge("5.5", 0, b"", SUCCESS), Ok(()));
    assert_eq!(judge("5.5", 0, b"\xff\rExecution status: PASS\n", "{\"status\": \"RUNNING\"}\nrubbish"), Ok(()));
    assert_eq!(judge("3.22.02", 0, b"", ""), Ok(()));
}

#[test]
fn any_sign_of_failure_beats_exit_code_0() {
    assert_eq!(judge("5.5", 0, b"Execution status: FAIL\n", SUCCESS).unwrap_err(), "Execution status: FAIL");
    let failure = judge("5.5", 0, b"Execution status: PASS", FAILURE).unwrap_err();
    assert_eq!(failure, "the trainer reported a failure: no \"data\"");
    assert!(judge("5.5", 0, b"", "").unwrap_err().contains("never reported"));
    assert!(judge("5.5", 1, b"Execution status: PASS", SUCCESS).is_err());
}

#[test]
fn a_mark_is_found_anywhere_in_an_endless_line() {
    for length in 65_520..65_540 {
        let log = "x".repeat(length) + "Execution status: FAIL" + &"x".repeat(100);
        assert!(judge("5.5", 0, log.as_bytes(), SUCCESS).is_err());
    }
}

#[test]
fn pointpillars_reports_in_folders_of_its_own_naming() {
    for release in ["5.2", "5.5", "6.26.3"] {
        let network = CATALOG.network(release, "pointpillars").unwrap();
        assert_eq!(network.action("evaluate").unwrap().status_files()[0], "eval/status.json");
        assert_eq!(network.action("inference").unwrap().status_files()[0], "infer/status.json");
    }
}
