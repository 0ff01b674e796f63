//! The console, in headless Chromium. With SCREENSHOTS set to a folder, each page is saved there.

use std::path::Path;

use super::{NASTY, Site, TOKEN};
use crate::support::{Browser, eventually};

const ENTER: &str = "\u{E007}";

/// Also checks that the page fits a phone.
async fn look_at(browser: &Browser, name: &str) {
    for (width, height) in [(390, 800), (1200, 800)] {
        browser.resize(width, height).await;
        let fits = async || {
            browser
                .evaluate("document.documentElement.scrollWidth <= innerWidth")
                .await
                == true
        };
        eventually(&format!("{name} fits {width} pixels"), fits).await;
        if let Some(folder) = std::env::var_os("SCREENSHOTS") {
            browser
                .screenshot(&Path::new(&folder).join(format!("{name}-{width}.png")))
                .await;
        }
    }
}

#[tokio::test]
async fn on_call_finds_who_is_limited_and_why_raises_the_limit_and_undoes_that() {
    let (site, browser) = tokio::join!(Site::shop(), Browser::start());
    let grpc = &site.server.grpc;
    assert_eq!(
        (
            grpc.admitted("orders", "acme", 12).await,
            grpc.admitted("orders", "bob", 2).await
        ),
        (5, 2)
    );

    browser
        .open(&format!("http://{}/", site.server.admin_addr))
        .await;
    browser.type_in("token", &format!("wrong{ENTER}")).await;
    browser.wait_for("That token is wrong.").await;
    look_at(&browser, "sign-in").await;
    browser.type_in("author", "night shift").await;
    browser.type_in("token", &format!("{TOKEN}{ENTER}")).await;
    browser
        .wait_for("Every replica gives the same answer.")
        .await;
    eventually("the chart has curves", async || {
        browser
            .evaluate("document.querySelectorAll('polyline').length")
            .await
            == 2
    })
    .await;
    look_at(&browser, "overview").await;

    browser.click("Top callers").await;
    browser.wait_for("route=orders key=bob").await;
    look_at(&browser, "callers").await;
    browser.click("route=orders key=acme").await;
    browser.wait_for("The call would be denied").await;
    browser.wait_for("0 of 5").await;
    look_at(&browser, "explain").await;

    browser.click("Raise orders").await;
    browser.type_in("rate", "lots").await;
    browser.wait_for("Rate: invalid type").await;
    browser.click("in an hour").await;
    browser.type_in("rate", "8").await;
    browser
        .wait_for("8 calls a day in all where key is acme, in place of orders, until")
        .await;
    look_at(&browser, "form").await;
    browser.click("Save").await;
    browser.wait_for("The call would be allowed").await;
    assert_eq!(grpc.admitted("orders", "acme", 5).await, 3);

    browser.click("Rules").await;
    browser.wait_for("1 to 3 of 3").await;
    look_at(&browser, "rules").await;
    browser.click("History").await;
    browser.wait_for("night shift").await;
    look_at(&browser, "history").await;
    browser.click("Roll back revision 2").await;
    browser.wait_for("Undo revision 2?").await;
    browser
        .evaluate("document.querySelector('dialog form').requestSubmit()")
        .await;
    browser.wait_for("Undone, as revision 3.").await;
    assert_eq!(grpc.look("orders", "acme").await.limit, 5);

    browser.click("Top callers").await;
    browser.click("Reset route=orders key=acme").await;
    browser.click("Refill").await;
    browser
        .wait_for("Refilled, on every replica: 5 of 5 tokens were in use.")
        .await;
    browser.click("Reset route=orders key=acme").await;
    browser.click("Refill").await;
    browser.wait_for("Nothing was in use").await;
    assert_eq!(grpc.admitted("orders", "acme", 6).await, 5);

    browser.click("History").await;
    browser.wait_for("Resets and grants").await;
    look_at(&browser, "resets").await;
    let reset = "document.querySelector('main section:last-of-type')";
    let shown = browser.evaluate(&format!("{reset}.innerText")).await;
    super::assert_has(shown.as_str().unwrap(), &["night shift", "key=sha256:"]);
    let buttons = format!("{reset}.querySelectorAll('button').length");
    assert_eq!(browser.evaluate(&buttons).await, 0);
    browser.assert_no_script_errors().await;
}

#[tokio::test]
async fn rules_are_paged_searched_and_edited_without_losing_an_update_and_text_stays_text() {
    let (site, browser) = tokio::join!(Site::shop(), Browser::start());
    let markup = NASTY.replace('\u{1b}', "");
    let many = "INSERT INTO rategate.rules (name, match, rate) SELECT 'r' || n, ARRAY['t=' || n], 1 FROM generate_series(100, 199) n";
    site.postgres.execute(many).await;
    let term = format!("key={markup}");
    let set = [
        "rules", "set", "odd", "--domain", &markup, "--match", &term, "--rate", "1", "--author",
        &markup,
    ];
    assert_eq!(super::cli(&site.server, &set).await.code, 0);
    site.server.grpc.check("orders", NASTY).await;
    site.server
        .grpc
        .allows(NASTY, &[&format!("k={NASTY}")])
        .await;

    browser
        .open(&format!("http://{}/#token={TOKEN}", site.server.admin_addr))
        .await;
    for page in ["Top callers", "Explain", "History", "Rules"] {
        browser.click(page).await;
        let shown =
            async || browser.evaluate("document.title").await == format!("{page} · rategate");
        eventually(page, shown).await;
        browser.wait_for("<img src=x").await;
        assert_eq!(
            browser
                .evaluate("document.querySelectorAll('main img').length")
                .await,
            0
        );
        look_at(&browser, &format!("odd-{page}")).await;
    }
    assert!(
        !browser
            .evaluate("location.href")
            .await
            .as_str()
            .unwrap()
            .contains(TOKEN)
    );

    browser.click("Next").await;
    browser.wait_for("51 to 100 of 103").await;
    browser.type_in("search", "T=150").await;
    browser.wait_for("1 to 1 of 1.").await;
    browser.click("Edit r150").await;
    site.cli("rules set r150 --rate 2").await;
    browser.type_in("rate", &format!("3{ENTER}")).await;
    browser.wait_for("Someone has changed the rule").await;
    browser.click("Cancel").await;

    browser.click("New rule").await;
    browser.type_in("name", "r150-block").await;
    browser.type_in("match", "t=150\nkey").await;
    browser.type_in("rate", &format!("0{ENTER}")).await;
    browser.wait_for("1 to 2 of 2.").await;
    browser.click("Edit r150-block").await;
    browser.click("Delete").await;
    browser.wait_for("The history can bring it back.").await;
    browser.click("Delete").await;
    browser.wait_for("1 to 1 of 1.").await;
    browser.assert_no_script_errors().await;
}
