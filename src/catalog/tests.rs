use super::*;

#[test]
fn every_built_in_file_parses() {
    let catalog = Catalog::load(None, None).unwrap();
    for release in catalog.releases() {
        assert!(catalog.networks(&release).unwrap().len() > 20);
    }
}
