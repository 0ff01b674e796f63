//! Every field of a rule, through every interface that reads or writes rules.

use jiff::{SignedDuration, Timestamp};
use rategate::engine::rules::{FIELDS, Field, FieldKind, Presence};
use reqwest::Method;
use serde_json::{Value, json};

use super::{Site, TOKEN, assert_has, cli, with_admin};
use crate::support::{Browser, eventually};

/// A valid rule that gives `field` a value other than its default. A new field needs a line here.
fn sample(field: &Field) -> Value {
    let fields = match field.name {
        "domain" => json!({"domain": "edge"}),
        "name" => json!({"name": "a:b/c"}),
        "overrides" => json!({"overrides": "orders"}),
        "match" => json!({"match": ["key~a{1,2}", "plan=pro"]}),
        // Only an override with a cost stays valid once its rate is unset.
        "rate" => json!({"rate": 7, "overrides": "orders", "cost": 2}),
        "period" => json!({"period": "5m"}),
        "burst" => json!({"burst": 11}),
        "cost" => json!({"cost": 3}),
        "algorithm" => json!({"algorithm": "sliding_window"}),
        "per" => json!({"per": ["user", "key"]}),
        "mode" => json!({"mode": "shadow"}),
        "unlimited" => json!({"unlimited": true, "rate": null}),
        "overdraft" => json!({"overdraft": false}),
        "on_failure" => json!({"on_failure": "deny"}),
        "expires_at" => json!({"expires_at": "2999-01-01T00:00:00.000001Z"}),
        "lease" => json!({"lease": "1s"}),
        "unit" => json!({"unit": "tokens"}),
        "lockout" => json!({"lockout": "15m"}),
        "time_zone" => json!({"time_zone": "Asia/Kolkata", "algorithm": "fixed_window"}),
        "starts_at" => json!({"starts_at": "$billing_start", "algorithm": "fixed_window"}),
        other => panic!("the field `{other}` has no sample"),
    };
    assert!(!fields[field.name].is_null(), "{fields} lacks its field");
    let name = format!("with-{}", field.name);
    let base = json!({"domain": "default", "name": name, "match": ["key=a"], "rate": 5});
    with(&base, fields)
}

#[tokio::test]
async fn every_field_survives_every_interface() {
    let samples: Vec<_> = FIELDS.iter().map(sample).collect();
    let mut in_file = samples.clone();
    in_file.push(json!({"name": "orders", "match": ["key"], "rate": 5}));
    let from_file = with_admin().rules(&json!({"rules": in_file}).to_string());
    let (site, from_file, browser) =
        tokio::join!(Site::shop(), from_file.start(), Browser::start());
    let (_, openapi) = site.api(Method::GET, "openapi.json", Value::Null).await;
    let properties = &openapi["components"]["schemas"]["RuleSpec"]["properties"];
    browser
        .open(&format!("http://{}/#token={TOKEN}", site.server.admin_addr))
        .await;
    browser.click("Rules").await;

    for (field, rule) in FIELDS.iter().zip(samples) {
        let trip = Trip {
            site: &site,
            field,
            rule,
        };
        let get = format!("rules get {}", trip.address());
        let shown = cli(&from_file, &Vec::from_iter(get.split(' '))).await;
        assert_eq!(
            in_yaml(&shown.stdout),
            std::slice::from_ref(&trip.rule),
            "from a file"
        );
        assert!(properties[field.name].is_object(), "{properties}");

        trip.through_apply_and_history().await;
        trip.through_set().await;
        trip.through_the_api().await;
        trip.through_sql().await;
        trip.through_the_form(&browser).await;
    }
    browser.assert_no_script_errors().await;
}

/// One field's sample. Each `through_` method creates the rule, checks it, and deletes it.
struct Trip<'a> {
    site: &'a Site,
    field: &'static Field,
    rule: Value,
}

impl Trip<'_> {
    async fn through_apply_and_history(&self) {
        let file = self.site.postgres.dir.path().join("rules.yaml");
        std::fs::write(&file, json!({"rules": [self.rule]}).to_string()).unwrap();
        let applied = self
            .site
            .cli(&format!("rules apply {}", file.display()))
            .await;
        if !self.field.is_key() {
            assert_has(&applied, &[&format!(" {}: ", self.field.name)]);
        }
        let exported = in_yaml(&self.site.try_cli("rules export").await.stdout);
        assert!(exported.contains(&self.rule), "{exported:?}");

        self.delete().await;
        let history = self.site.json("rules history --limit 1").await;
        let deletion = &history["revisions"][0];
        assert_eq!(deletion["changes"][0]["before"], self.rule, "history");
        self.site
            .cli(&format!("rules rollback {}", deletion["revision"]))
            .await;
        self.expect(&self.rule, "rollback").await;
        self.delete().await;
    }

    async fn through_set(&self) {
        let set = format!("rules set {}", self.address());
        let flags = self.stated().filter(|(field, _)| !field.is_key());
        let flags: String = flags.map(|(field, value)| flag(field, value)).collect();
        self.site.cli(&format!("{set}{flags}")).await;
        self.expect(&self.rule, "rules set").await;

        let (other, value) = self.another_field();
        self.site.cli(&format!("{set} --{other} {value}")).await;
        let updated = with(&self.rule, json!({other: value}));
        self.expect(&updated, "an update of another field").await;

        if self.field.presence == Presence::Optional && !self.field.is_key() {
            self.site
                .cli(&format!("{set} --unset {}", self.field.name))
                .await;
            self.expect(&with(&updated, json!({self.field.name: null})), "--unset")
                .await;
        }
        self.delete().await;
    }

    async fn through_the_api(&self) {
        let (status, answer) = self
            .site
            .api(Method::PUT, "rule", json!({"rule": self.rule}))
            .await;
        assert_eq!(status, 200, "{answer}");
        self.expect(&self.rule, "the admin API").await;
        // The value is in the column of the field's name, where someone with SQL looks for it.
        let (name, value) = (self.field.name, sql(&self.rule[self.field.name]));
        let row = format!(
            "SELECT FROM rategate.rules WHERE name = {} AND \"{name}\" = {value}",
            sql(&self.rule["name"])
        );
        self.site
            .postgres
            .execute(&format!(
                "DO $$ BEGIN ASSERT EXISTS ({row}), '{name}'; END $$"
            ))
            .await;
        self.delete().await;
    }

    async fn through_sql(&self) {
        let cells = self
            .stated()
            .map(|(field, value)| (format!("\"{}\"", field.name), sql(value)));
        let (columns, values): (Vec<_>, Vec<_>) = cells.unzip();
        let (columns, values) = (columns.join(", "), values.join(", "));
        let insert = format!("INSERT INTO rategate.rules ({columns}) VALUES ({values})");
        self.site.postgres.execute(&insert).await;
        self.expect(&self.rule, "SQL").await;
        self.delete().await;
    }

    async fn through_the_form(&self, browser: &Browser) {
        browser.click("New rule").await;
        for (field, value) in self.stated() {
            // The form offers lifetimes in minutes, not dates.
            let text = match field.kind {
                FieldKind::Time => "60".to_owned(),
                _ => texts(value).join("\n"),
            };
            enter(browser, field.name, &text).await;
        }
        let in_an_hour = Timestamp::now() + SignedDuration::from_hours(1);
        save(browser).await;
        let mut rule = self.rule.clone();
        if self.field.kind == FieldKind::Time {
            let end = self.served().await[self.field.name].take();
            let time: Timestamp = end.as_str().unwrap().parse().unwrap();
            assert!(
                time.duration_since(in_an_hour).as_secs().abs() < 60,
                "{time}"
            );
            rule[self.field.name] = end;
        }
        self.expect(&rule, "the form").await;

        browser
            .click(&format!("Edit {}", rule["name"].as_str().unwrap()))
            .await;
        let (other, value) = self.another_field();
        enter(browser, other, &value.to_string()).await;
        save(browser).await;
        self.expect(&with(&rule, json!({other: value})), "an edit in the form")
            .await;
        self.delete().await;
    }

    fn another_field(&self) -> (&'static str, u64) {
        (
            if matches!(self.field.name, "cost" | "unit") {
                "rate"
            } else {
                "cost"
            },
            4,
        )
    }

    fn stated(&self) -> impl Iterator<Item = (&'static Field, &Value)> {
        FIELDS
            .iter()
            .filter_map(|field| Some((field, self.rule.get(field.name)?)))
    }

    /// The arguments that name the rule.
    fn address(&self) -> String {
        let [name, domain] = ["name", "domain"].map(|key| self.rule[key].as_str().unwrap());
        format!("{name} --domain {domain}")
    }

    /// Null if the service has no such rule.
    async fn served(&self) -> Value {
        let [name, domain] = ["name", "domain"].map(|key| self.rule[key].as_str().unwrap());
        let path = format!("rule?name={name}&domain={domain}");
        self.site.api(Method::GET, &path, Value::Null).await.1["rule"].take()
    }

    async fn expect(&self, rule: &Value, interface: &str) {
        let what = format!("{rule} is served after {interface}");
        eventually(&what, async || self.served().await == *rule).await;
    }

    async fn delete(&self) {
        self.site
            .cli(&format!("rules delete {}", self.address()))
            .await;
        self.expect(&Value::Null, "rules delete").await;
    }
}

/// `rule` with `fields` in place of its own. A null removes the field.
fn with(rule: &Value, fields: Value) -> Value {
    let mut rule = rule.as_object().unwrap().clone();
    rule.extend(fields.as_object().unwrap().clone());
    rule.retain(|_, value| !value.is_null());
    rule.into()
}

/// The rules of a file, each with its domain, which YAML leaves out where it is the default.
fn in_yaml(text: &str) -> Vec<Value> {
    let file: Value = serde_saphyr::from_str(text).unwrap();
    let rules = file["rules"].as_array().unwrap().iter().cloned();
    rules
        .map(|rule| with(&json!({"domain": "default"}), rule))
        .collect()
}

/// A value as someone would type it, or each item of a list.
fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

fn flag(field: &Field, value: &Value) -> String {
    let name = field.name.replace('_', "-");
    match (field.kind, field.presence) {
        (FieldKind::Bool, Presence::Defaulted) => format!(" --{name}"),
        _ => format!(" --{name} {}", texts(value).join(" ")),
    }
}

fn sql(value: &Value) -> String {
    match value {
        Value::Array(_) => format!("ARRAY['{}']", texts(value).join("', '")),
        _ => format!("'{}'", texts(value)[0]),
    }
}

/// Sets a control of the open form, even one that is folded away. A menu ignores a value that it
/// does not offer, so the value is read back.
async fn enter(browser: &Browser, name: &str, text: &str) {
    let control = format!("document.querySelector('dialog [name={name}]')");
    let script = format!("({control}.value = {}, {control}.value)", json!(text));
    assert_eq!(browser.evaluate(&script).await, text, "{name}");
}

async fn save(browser: &Browser) {
    browser.click("Save").await;
    let is_closed = async || browser.evaluate("!document.querySelector('dialog')").await == true;
    eventually("the form is saved", is_closed).await;
}
