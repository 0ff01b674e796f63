//! The Helm chart and the examples, run as a kubelet would run them.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{documents, items, read, text};
use crate::support::{
    Envoy, Pki, Postgres, Process, Rategate, Redis, Signal, eventually, free_port, get,
    must_succeed, rategate, repo_path, run, tool,
};

fn helm(verb: &str, values: &Value, dir: &TempDir) -> Command {
    let file = dir.path().join("values.json");
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = tool("helm");
    helm.arg(verb)
        .arg(repo_path("deploy/helm/rategate"))
        .arg("--values")
        .arg(file);
    helm
}

/// With each mount in `dir`, and with secrets from `secret`.
fn command_of(container: &Value, dir: &TempDir, secret: impl Fn(&str) -> String) -> Command {
    let mounts: Vec<_> = items(&container["volumeMounts"]).collect();
    let here = |value: &Value| {
        let moved = |value: String, mount: &&Value| {
            let folder = dir.path().join(text(&mount["name"]));
            fs::create_dir_all(&folder).unwrap();
            value.replace(text(&mount["mountPath"]), folder.to_str().unwrap())
        };
        mounts
            .iter()
            .fold(text(value).replace("[::]", "127.0.0.1"), moved)
    };
    let mut command = rategate(&[]);
    command.args(items(&container["args"]).map(here));
    for variable in items(&container["env"]) {
        let value = match variable["valueFrom"]["secretKeyRef"]["name"].as_str() {
            Some(name) => secret(name),
            None => here(&variable["value"]),
        };
        command.env(text(&variable["name"]), value);
    }
    command
}

#[test]
fn the_chart_lints_and_refuses_what_would_give_wrong_answers() {
    let dir = TempDir::new().unwrap();
    must_succeed(helm("lint", &json!({}), &dir).arg("--strict"));
    let rendered = must_succeed(&mut helm("template", &json!({}), &dir));
    assert!(rendered.contains("replicas: 1\n"), "{rendered}");
    for (values, cause) in [
        (json!({"replicas": 2}), "need redis.secret"),
        (
            json!({"autoscaling": {"enabled": true}}),
            "need redis.secret",
        ),
        (json!({"tls": {"mutual": true}}), "needs tls.secret"),
        (
            json!({"networkPolicy": {"enabled": true}}),
            "networkPolicy.clients",
        ),
        (json!({"rules": {"shop": "rules: []"}}), "must end in .yaml"),
    ] {
        let output = helm("template", &values, &dir).output().unwrap();
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(cause),
            "{values}: {output:?}"
        );
    }
    let version = format!("appVersion: {}\n", env!("CARGO_PKG_VERSION"));
    assert!(read("deploy/helm/rategate/Chart.yaml").contains(&version));
}

#[test]
fn the_chart_leaves_the_workers_to_the_binary_when_they_are_null() {
    let dir = TempDir::new().unwrap();
    for (values, is_set) in [(json!({}), true), (json!({"workers": null}), false)] {
        let rendered = must_succeed(&mut helm("template", &values, &dir));
        assert_eq!(rendered.contains("RATEGATE_WORKERS"), is_set, "{values}");
    }
}

#[tokio::test]
async fn the_chart_renders_what_the_binary_runs_on_with_everything_on() {
    let (dir, pki, (postgres, redis)) = (
        TempDir::new().unwrap(),
        Pki::new(),
        tokio::join!(Postgres::start(), Redis::start()),
    );
    let [grpc, metrics, admin, http] = [(); 4].map(|()| free_port());
    let values = json!({
        "redis": {"secret": "redis"}, "database": {"secret": "database"}, "admin": {"secret": "admin"},
        "tls": {"secret": "tls", "mutual": true},
        "rules": {"shop.yaml": "rules:\n  - {name: once, match: [key], rate: 1, period: 1h}\n"},
        "ports": {"grpc": grpc, "metrics": metrics, "admin": admin, "http": http},
        "args": ["--on-redis-failure=deny"], "env": [{"name": "RATEGATE_REDIS_TIMEOUT", "value": "10s"}],
        "drainSeconds": 1,
        "autoscaling": {"enabled": true},
        "serviceMonitor": {"enabled": true, "labels": {"release": "monitoring"}},
        "networkPolicy": {"enabled": true, "clients": [{"podSelector": {}}], "scrapers": [{"namespaceSelector": {}}]},
    });
    must_succeed(helm("lint", &values, &dir).arg("--strict"));
    let objects = documents(&must_succeed(&mut helm("template", &values, &dir)));
    let of_kind = |kind| {
        objects
            .iter()
            .find(|object| object["kind"] == kind)
            .unwrap_or_else(|| panic!("no {kind}"))
    };
    let pod = &of_kind("Deployment")["spec"]["template"];
    for (kind, selector) in [
        ("PodDisruptionBudget", "selector"),
        ("NetworkPolicy", "podSelector"),
        ("ServiceMonitor", "selector"),
    ] {
        assert_eq!(
            of_kind(kind)["spec"][selector]["matchLabels"],
            pod["metadata"]["labels"],
            "{kind}"
        );
    }
    assert_eq!(
        of_kind("ServiceMonitor")["metadata"]["labels"]["release"],
        "monitoring"
    );
    assert_eq!(of_kind("HorizontalPodAutoscaler")["spec"]["minReplicas"], 2);
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 16);

    let container = &pod["spec"]["containers"][0];
    let secret = |name: &str| match name {
        "redis" => redis.url(),
        "database" => postgres.url(),
        _ => "token".to_owned(),
    };
    let (command, identity) = (command_of(container, &dir, secret), pki.issue("rategate"));
    fs::write(
        dir.path().join("rules/shop.yaml"),
        text(&of_kind("ConfigMap")["data"]["shop.yaml"]),
    )
    .unwrap();
    for (from, to) in [
        (&identity.cert, "tls.crt"),
        (&identity.key, "tls.key"),
        (&pki.ca, "ca.crt"),
    ] {
        fs::copy(from, dir.path().join("tls").join(to)).unwrap();
    }
    let mut process = Process::spawn(command);
    let passes = async |probe: &str| {
        let url = format!(
            "http://127.0.0.1:{metrics}{}",
            text(&container[probe]["httpGet"]["path"])
        );
        get(&url).await.is_ok_and(|(status, _)| status == 200)
    };
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        process
            .wait_until(probe, async |_| passes(probe).await)
            .await;
    }

    // As under `kubectl exec`, which has the container's variables.
    let exec = async |args: &[&str]| {
        let mut container = container.clone();
        container["args"] = json!(args);
        run(command_of(&container, &dir, secret)).await.code
    };
    let check = [
        "check",
        "orders",
        "ann",
        "--tls-ca",
        &pki.ca,
        "--tls-cert",
        &identity.cert,
        "--tls-key",
        &identity.key,
    ];
    assert_eq!(
        [
            exec(&check).await,
            exec(&check).await,
            exec(&check[..5]).await,
            exec(&["top"]).await
        ],
        [0, 1, 2, 0]
    );
    process.signal(Signal::SIGTERM);
    eventually("it is not ready", async || !passes("readinessProbe").await).await;
    assert_eq!(process.wait_for_exit().await.code(), Some(0));
}

#[tokio::test]
async fn the_sidecar_example_serves_on_its_socket() {
    let (dir, (postgres, redis)) = (
        TempDir::new().unwrap(),
        tokio::join!(Postgres::start(), Redis::start()),
    );
    let sidecar = &documents(&read("deploy/sidecar/pod.yaml"))[0]["spec"]["initContainers"][0];
    let mut command = command_of(sidecar, &dir, |name| {
        if name == "redis" {
            redis.url()
        } else {
            postgres.url()
        }
    });
    command.env("RATEGATE_METRICS_ADDR", "off");
    let socket = format!("unix:{}/socket/grpc.sock", dir.path().display());
    let answers = async |_: &_| {
        run(rategate(&["check", "orders", "ann", "--addr", &socket]))
            .await
            .code
            == 0
    };
    Process::spawn(command)
        .wait_until("it answers", answers)
        .await;
}

fn istio_filters() -> Vec<Value> {
    let list = documents(&read("deploy/istio/envoyfilters.yaml")).remove(0);
    items(&list["items"]).cloned().collect()
}

#[test]
fn istios_patches_reach_a_gateway_from_istioctl_and_one_from_istios_chart() {
    let filters = istio_filters();
    let [by_istioctl, by_chart] = ["ingressgateway", "ingress"].map(|label| {
        let specs = filters.iter().map(|filter| &filter["spec"]);
        specs
            .filter(|spec| spec["workloadSelector"]["labels"] == json!({"istio": label}))
            .flat_map(|spec| items(&spec["configPatches"]))
            .collect::<Vec<_>>()
    });
    assert_eq!((by_chart.len(), &by_chart), (3, &by_istioctl));
}

#[test]
fn istio_and_envoy_gateway_retry_and_eject_as_the_edge_configuration_does() {
    let edge = &documents(&read("deploy/envoy/envoy.yaml"))[0]["static_resources"];
    let manager = &edge["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"];
    let retries = |filter: &Value| {
        let path = "/typed_config/rate_limit_service/grpc_service/retry_policy";
        filter.pointer(path).unwrap().clone()
    };
    let (policy, cluster) = (retries(&manager["http_filters"][0]), &edge["clusters"][1]);

    let istio = &istio_filters()[0]["spec"]["configPatches"];
    assert_eq!(retries(&istio[0]["patch"]["value"]), policy);
    assert_eq!(
        istio[1]["patch"]["value"]["outlier_detection"],
        cluster["outlier_detection"]
    );
    let budget = &cluster["circuit_breakers"]["thresholds"][0]["retry_budget"];
    assert_eq!(
        documents(&read("deploy/istio/destinationrule.yaml"))[0]["spec"]["trafficPolicy"]["retryBudget"],
        json!({"percent": budget["budget_percent"]["value"], "minRetryConcurrency": budget["min_retry_concurrency"]})
    );

    let gateway = &documents(&read("deploy/envoy-gateway/retries.yaml"))[0]["spec"]["jsonPatches"];
    assert_eq!(
        Vec::from_iter(items(gateway).map(|patch| &patch["operation"]["value"])),
        [
            &policy,
            &cluster["outlier_detection"],
            &cluster["circuit_breakers"]
        ]
    );
}

#[tokio::test]
async fn istios_patches_limit_requests_in_a_real_envoy() {
    let rules = "domain: edge\nrules: [{name: r, match: [path=/login, masked_remote_address], rate: 1, period: 1h}]";
    let (server, port) = (Rategate::builder().rules(rules).start().await, free_port());
    let filters = istio_filters();
    let [mut filter, host] =
        [0, 1].map(|at| filters[at]["spec"]["configPatches"][0]["patch"]["value"].clone());
    filter["typed_config"]["timeout"] = "10s".into();

    let edge = read("deploy/envoy/envoy.yaml")
        .replace(
            r#""::", ipv4_compat: true, port_value: 10000"#,
            &format!("127.0.0.1, port_value: {port}"),
        )
        .replace(
            "port_value: 8000}",
            &format!("port_value: {}}}", crate::support::start_app().await),
        )
        .replace(
            "port_value: 8081}",
            &format!("port_value: {}}}", server.grpc_port()),
        );
    let mut config = documents(&edge).remove(0);
    let cluster = config
        .pointer_mut("/static_resources/clusters/1")
        .unwrap()
        .as_object_mut()
        .unwrap();
    cluster["name"] = filter
        .pointer("/typed_config/rate_limit_service/grpc_service/envoy_grpc/cluster_name")
        .unwrap()
        .clone();
    cluster.remove("health_checks");
    let manager = config
        .pointer_mut("/static_resources/listeners/0/filter_chains/0/filters/0/typed_config")
        .unwrap();
    manager["http_filters"][0] = filter;
    manager["route_config"]["virtual_hosts"][0]["rate_limits"] = host["rate_limits"].clone();
    let _envoy = Envoy::start(&config.to_string()).await;
    for (path, status) in [("/login", 200), ("/login?again", 429), ("/other", 200)] {
        assert_eq!(
            get(&format!("http://127.0.0.1:{port}{path}"))
                .await
                .unwrap()
                .0,
            status,
            "{path}"
        );
    }
}

#[test]
fn the_examples_name_the_image_of_this_version() {
    let gateway = documents(&read("deploy/envoy-gateway/values.yaml")).remove(0);
    let sidecar = documents(&read("deploy/sidecar/pod.yaml")).remove(0);
    let images = [
        gateway.pointer(
            "/config/envoyGateway/provider/kubernetes/rateLimitDeployment/container/image",
        ),
        sidecar.pointer("/spec/initContainers/0/image"),
    ];
    assert_eq!(
        images.map(|image| text(image.unwrap())),
        [concat!("rategate:", env!("CARGO_PKG_VERSION")); 2]
    );
    assert_eq!(
        documents(&read("deploy/envoy-gateway/policy.yaml"))[0]["kind"],
        "BackendTrafficPolicy"
    );
}
