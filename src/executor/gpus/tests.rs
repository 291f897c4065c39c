use super::*;

const LISTING: &str = "\
GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-1111)
  MIG 1g.10gb+me  Device  0: (UUID: MIG-aaaa)
  MIG 3g.40gb     Device  1: (UUID: MIG-bbbb)
GPU 1: NVIDIA A100-SXM4-80GB (UUID: GPU-2222)
Unable to determine the device handle for gpu 0000:3B:00.0: Unknown Error
GPU 2: A100-PCIE-40GB (UUID: GPU-3333)
  MIG 4g.20gb Device 0: (UUID: MIG-GPU-3333/2/0)
  MIG Device 1: (UUID: MIG-GPU-3333/3/0)
GPU 3: NVIDIA H100 (PCIe) (UUID: GPU-4444)
GPU 10: Tesla T4 (UUID: GPU-5555)
";
const MODES: &str = "GPU-1111, Enabled\nGPU-2222, Disabled\nGPU-3333, Enabled\nGPU-4444, Enabled\nGPU-5555, [N/A]\n";

fn summary(devices: &[Device]) -> Vec<(&str, Option<&str>, Option<u32>)> {
    devices.iter().map(|device| (device.id.as_str(), device.kind.as_deref(), device.index)).collect()
}

fn listed(array: &str) -> Vec<Listed> {
    array.parse::<toml::Value>().unwrap().try_into().unwrap()
}

#[test]
fn slices_of_both_formats_are_found_and_a_card_in_mig_mode_is_never_a_device() {
    let devices = usable_devices(None, &smi::cards(LISTING, MODES));
    let expected = [
        ("GPU-2222", Some("NVIDIA A100-SXM4-80GB"), Some(1)),
        ("GPU-5555", Some("Tesla T4"), Some(10)),
        ("MIG-aaaa", Some("1g.10gb+me"), None),
        ("MIG-bbbb", Some("3g.40gb"), None),
        ("MIG-GPU-3333/2/0", Some("4g.20gb"), None),
        ("MIG-GPU-3333/3/0", None, None),
    ];
    assert_eq!(summary(&devices), expected);
}

#[test]
fn rubbish_lists_no_gpu() {
    for text in ["", "No devices found.", "GPU x: (UUID: )", "  MIG 1g.5gb Device 0: (UUID: MIG-a)", "(UUID: )"] {
        assert_eq!(smi::cards(text, text), []);
    }
}

#[test]
fn configured_gpus_are_filled_in_from_discovery() {
    let entries = listed(r#"[1, "GPU-5555", "MIG-bbbb", { id = "MIG-aaaa", type = "small" }, "7"]"#);
    let expected = [
        ("1", Some("NVIDIA A100-SXM4-80GB"), Some(1)),
        ("GPU-5555", Some("Tesla T4"), Some(10)),
        ("MIG-bbbb", Some("3g.40gb"), None),
        ("MIG-aaaa", Some("small"), None),
        ("7", None, Some(7)),
    ];
    assert_eq!(summary(&usable_devices(Some(&entries), &smi::cards(LISTING, MODES))), expected);
}

#[test]
fn a_configuration_that_would_share_a_gpu_is_refused() {
    let refusal = |array| check_listed(&listed(array), &smi::cards(LISTING, MODES)).unwrap_err().to_string();
    assert!(refusal(r#"["1", "GPU-2222"]"#).contains("twice"));
    assert!(refusal(r#"["0"]"#).contains("MIG mode"));
    assert!(refusal(r#"["1,10"]"#).contains("not one GPU"));
}

#[test]
fn a_process_is_traced_to_its_slice() {
    let instance =
        |gpu| format!("<gpu_instance_id>{gpu}</gpu_instance_id><compute_instance_id>0</compute_instance_id>");
    let card = |id, used| {
        format!(
            "<gpu id=\"0\"><mig_devices><mig_device><index>0</index>{}</mig_device><mig_device><index>1</index>{}\
             </mig_device></mig_devices><uuid>{id}</uuid><processes><process_info>{}</process_info></processes></gpu>",
            instance(9),
            instance(2),
            instance(used)
        )
    };
    let report = card("GPU-1111", 2) + &card("GPU-3333", 9);
    assert_eq!(smi::busy_slices(&report, "GPU-1111"), [1]);
    assert_eq!(smi::busy_slices(&report, "GPU-3333"), [0]);
    assert!(smi::busy_slices(&report, "GPU-2222").is_empty());
}

proptest::proptest! {
    #[test]
    fn any_listing_gives_only_devices_that_can_be_handed_out(
        listing in r"((GPU [0-9]{1,11}: .{0,4}|  MIG (1g.5gb)? Device +[0-9]:) \(UUID: ((GPU|MIG)-[ab])? ?\)\r?\n|.{0,9}\n){0,6}",
        modes in r"(GPU-[ab], (Enabled|Disabled|.{0,3})\n){0,3}",
    ) {
        let devices = usable_devices(None, &smi::cards(&listing, &modes));
        let ids: HashSet<_> = devices.iter().map(|device| device.id.as_str()).collect();
        proptest::prop_assert!(ids.len() == devices.len() && !ids.contains(""), "{devices:?}");
    }

    #[test]
    fn any_report_names_only_slices_that_it_holds(
        report in r"(<gpu id=|<uuid>a</uuid>|</?(mig_device|process_info|index)>|<index>[1é]</index>|<gpu_instance_id>1</gpu_instance_id><compute_instance_id>0</compute_instance_id>|.){0,40}",
    ) {
        for slice in smi::busy_slices(&report, "a") {
            proptest::prop_assert!(report.contains("<mig_device>") && report.contains(&slice.to_string()));
        }
    }
}
