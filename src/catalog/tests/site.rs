use std::fs;

use super::*;

fn site(files: &[(&str, &str)], registry: Option<&str>) -> Result<Catalog, String> {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
        fs::write(dir.path().join(name), text).unwrap();
    }
    Catalog::load(Some(dir.path()), registry).map_err(|error| format!("{error:#}"))
}

fn image(catalog: &Catalog, name: &str) -> String {
    catalog.network("5.2", name).unwrap().action("train").unwrap().image.clone().unwrap()
}

#[test]
fn a_site_moves_images_and_the_registry() {
    let images = "[\"5.2\".tasks]\n\"/images/tf1.sif\" = [\"ssd\"]";
    let catalog = site(&[("images.toml", images)], Some("registry.example/mirror/")).unwrap();
    assert_eq!(image(&catalog, "ssd"), "/images/tf1.sif");
    assert_eq!(image(&catalog, "dssd"), "registry.example/mirror/nvidia/tao/tao-toolkit:5.0.0-tf1.15.5");
}

#[test]
fn a_site_changes_one_network_and_no_other() {
    let changed = "\u{feff}extends = \"5.2/ssd\"\r\n[for.train.parameters]\r\n\"training_config.num_epochs\" = 7\r\n";
    let catalog = site(&[("5.2/ssd.toml", changed)], None).unwrap();
    let has_seven = |name| job_of(catalog.network("5.2", name).unwrap(), "train").text().contains("num_epochs: 7\n");
    assert!(has_seven("ssd") && !has_seven("dssd"));
}

#[test]
fn a_file_that_is_only_extended_need_not_be_whole() {
    let scans = "extends = \"5.2/datasets/_base\"\ndataset_type = \"scans\"";
    let files = [("5.2/datasets/_base.toml", "formats = [\"dicom\"]"), ("5.2/datasets/scans.toml", scans)];
    assert_eq!(site(&files, None).unwrap().dataset_type("5.2", "scans").unwrap().formats, ["dicom"]);
}

/// The example in the manual.
#[test]
fn a_site_adds_a_network() {
    let manual = include_str!("../../../docs/networks.md");
    let example = manual.split("```toml\n").find(|block| block.starts_with("# 6.26.3/my_detector.toml")).unwrap();
    let catalog = site(&[("6.26.3/my_detector.toml", example.split("```").next().unwrap())], None).unwrap();
    assert_eq!(catalog.default_release_with("my_detector").as_deref(), Some("6.26.3"));
    let job = job_of(catalog.network("6.26.3", "my_detector").unwrap(), "train").with(|job| job.gpus = Some(2));
    assert_eq!(job.command(), "my_detector train -e /job/spec.yaml");
    assert_eq!(job.yaml()["train"], json!({ "gpu_ids": [0, 1], "num_epochs": 10, "num_gpus": 2 }));
}

#[test]
fn a_mistake_in_a_sites_file_stops_start_up_and_is_named() {
    let ssd = "extends = \"5.2/ssd\"\n";
    for (name, text, because) in [
        ("5.2/a.toml", "extends = \"5.2/none\"", "no `5.2/none` to extend"),
        ("5.2/a.toml", "actions = [", "5.2/a.toml"),
        ("5.2/a.toml", &format!("{ssd}colour = 1"), "unknown field `colour`"),
        ("5.2/a.toml", &format!("{ssd}[for.train]\nfamily = \"tf3\""), "unknown variant `tf3`"),
        ("5.2/a.toml", &format!("{ssd}[for.trian]\nscale = \"one\""), "no action `trian`"),
        ("5.2/a.toml", &format!("{ssd}[for.train.fill]\nx = \"{{nowhere}}\""), "unknown source"),
        ("a.toml", ssd, "folder of its release"),
        (
            "pretrained/5.2.toml",
            "[[model]]\nname = \"a\"\npath = \"../a\"\nversions = []\nnetworks = []",
            "`path` must be",
        ),
    ] {
        let error = site(&[(name, text)], None).err().expect(because);
        assert!(error.contains(because) && error.contains(name), "{error}");
    }
    let circle = [("5.2/a.toml", "extends = \"5.2/b\""), ("5.2/b.toml", "extends = \"5.2/a\"")];
    assert!(site(&circle, None).err().unwrap().contains("circle"));
}
