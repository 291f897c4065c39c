//! Logins, paths and errors.

use super::*;

#[tokio::test]
async fn every_login_gives_a_token_and_earlier_ones_keep_working() {
    let server = Server::start().await;
    let nobody = server.with_key("");
    let logins = [
        (200, nobody.get(&format!("/api/v1/login/{ADMIN_KEY}")).await),
        (201, nobody.post("/api/v1/login", json!({"ngc_api_key": ADMIN_KEY})).await),
        (
            200,
            nobody
                .post("/api/v1/login", json!({"ngc_key": ADMIN_KEY, "ngc_org_name": "lab", "enable_telemetry": null}))
                .await,
        ),
        (200, nobody.post("/api/v2/login", json!({"ngc_key": ADMIN_KEY, "ngc_org_name": "lab"})).await),
    ];
    for (status, reply) in logins {
        assert_eq!(reply.status, status);
        let token = server.with_key(reply.json()["token"].as_str().unwrap());
        assert_eq!(reply.json()["user_id"], token.user_id().await);
    }
    nobody.get("/api/v1/login/wrong-key-of-some-length").await.refused(401, &["key"]);
    nobody.post("/api/v1/login", json!({})).await.refused(400, &["ngc_api_key"]);
    assert!(!server.site.output().contains(ADMIN_KEY) && !server.site.output().contains("wrong-key"));
}

#[tokio::test]
async fn the_release_follows_the_dialect_the_login_and_the_network() {
    let server = Server::with_config("[tao.releases]\nusers = '5.5'").await;
    let login = server.post("/api/v1/login", json!({"ngc_key": ADMIN_KEY})).await.json();
    let sixth = server.with_key(login["token"].as_str().unwrap());
    for (tao, path, network, release) in [
        (Tao::user(&sixth).await, "model", "classification_pyt", "5.2"),
        (Tao::users(&server).await, "experiments", "classification_pyt", "5.5"),
        (Tao::orgs(&server), "experiments", "classification_pyt", "5.5"),
        (Tao::orgs(&sixth), "experiments", "classification_pyt", "6.26.3"),
        (Tao::orgs(&sixth), "experiments", "classification_tf2", "6.26.3"),
        (Tao::orgs(&sixth), "experiments", "image", "5.5"),
    ] {
        assert_eq!(tao.post(path, json!({"network_arch": network})).await.json()["release"], release);
    }
    let dropped = json!({"type": "semantic_segmentation", "format": "unet"});
    assert_eq!(Tao::orgs(&sixth).post("datasets", dropped).await.json()["format"], "unet");
    assert!(Site::new("[tao.releases]\nv2 = '9'").await.refusal().contains("[tao.releases]"));
}

#[tokio::test]
async fn a_namespace_and_stray_slashes_are_accepted() {
    let server = Server::start().await;
    let user = server.user_id().await;
    assert_eq!(server.get(&format!("/default/api/v1//user/{user}/dataset/")).await.json(), json!([]));
    assert_eq!(server.get("/default/api/v1/health/liveness").await.json(), "OK");
    assert_eq!(server.get("/default/api/v1/orgs/lab%3Agpu_types").await.json()["local"]["gpu_count"], 2);
}

#[tokio::test]
async fn refusals_have_taos_shape_and_name_the_field() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    assert_eq!(tao.get("nothing").await.status, 404);
    for reply in [tao.get("nothing").await, tao.delete("model").await, tao.get("model/7").await] {
        let body: Value = serde_json::from_slice(&reply.body).unwrap();
        assert_eq!(body["error_code"], reply.status);
        assert!(body["error_desc"].is_string());
    }
    tao.get("model/7").await.refused(400, &["UUID"]);
    tao.get("model?size=few").await.refused(400, &["`size`"]);
    tao.post("model", json!({})).await.refused(400, &["`network_arch`"]);
    tao.post("model", json!({"network_arch": "resnet"})).await.refused(400, &["resnet", "classification_pyt"]);
    tao.post("model", json!({"network_arch": "dino", "name": 7, "version": "1"})).await.refused(400, &["`name`"]);
    tao.post("model", json!({"network_arch": "dino", "eval_dataset": "x"})).await.refused(400, &["`eval_dataset`"]);
    tao.post("dataset", json!({"type": "object_detection", "format": "x"})).await.refused(400, &["kitti"]);
    Tao::v2(&server).post("jobs", json!({"action": "train", "kind": "model"})).await.refused(400, &["`kind`"]);
    Tao::v2(&server).post("workspaces:backup", json!({})).await.refused(501, &["not supported", "taod backup"]);
}

#[tokio::test]
async fn neither_a_user_id_nor_an_organisation_in_the_path_grants_anything() {
    let server = Server::start().await;
    let (_, job) = trained(&server).await;
    let other = server.new_user("other", json!({})).await;
    Tao { client: other.clone(), ..Tao::user(&server).await }.get("model").await.refused(403, &["another user"]);
    Tao::v2(&other).get(&format!("jobs/{job}")).await.refused(404, &["job"]);
    assert_eq!(Tao::v2(&other).get("jobs").await.json(), json!({"jobs": []}));
    Tao::v2(&server.with_key("")).get("jobs").await.refused(401, &["key"]);
}

#[tokio::test]
async fn a_request_with_no_token_acts_as_the_configured_user() {
    let server = Server::with_config("[tao]\nanonymous_user = 'guest'").await;
    let nobody = Tao::v2(&server.with_key(""));
    nobody.get("datasets").await.refused(401, &["anonymous_user"]);
    let guest = server.new_user("guest", json!({})).await;
    let dataset = nobody.post("datasets", json!({"type": "image_classification"})).await.json();
    assert_eq!(dataset["user_id"], guest.user_id().await);

    let from_a_page =
        nobody.client.request(Method::GET, "/api/v2/orgs/lab/datasets").header("origin", "http://page.test");
    assert_eq!(Reply::to(from_a_page).await.status, 401);
    assert_eq!(Tao::v2(&server.with_key("invalid")).get("datasets").await.status, 401);
    assert_eq!(nobody.client.get("datasets").await.status, 401);
}
