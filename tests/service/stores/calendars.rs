//! Windows whose alignment changes while they run.

use fastrand::Rng;
use rategate::engine::bucket::Wait;

use super::*;

const HOUR: Micros = 3_600 * SECOND;
const DAY: Micros = 24 * HOUR;

#[tokio::test]
async fn a_customer_who_changes_zone_keeps_the_months_count() {
    let stores = Stores::start().await;
    let monthly = |zone| limit(Algorithm::FixedWindow, 10, "1mo").aligned(alignment(zone, ""));
    stores.set_time(20 * DAY);
    assert_eq!(stores.take(monthly("Europe/Berlin"), 10).await.remaining, 0);
    for (zone, offset) in [
        ("Europe/London", 0),
        ("Asia/Tokyo", 1),
        ("America/Lima", -5),
    ] {
        let left = (11 * DAY).strict_sub_signed(offset * HOUR as i64);
        assert_eq!(
            stores.take(monthly(zone), 1).await.wait,
            Wait::For(left),
            "{zone}"
        );
    }
    stores.set_time(31 * DAY + 5 * HOUR);
    assert_eq!(stores.take(monthly("America/Lima"), 1).await.remaining, 9);
}

#[tokio::test]
async fn a_call_that_lacks_the_anchor_does_not_end_the_month_early() {
    let stores = Stores::start().await;
    let monthly =
        |anchor| limit(Algorithm::FixedWindow, 10, "1mo").aligned(alignment("UTC", anchor));
    stores.set_time(7 * DAY);
    stores.take(monthly("2059-12-15"), 10).await;
    for anchor in ["", "2059-12-15"] {
        assert_eq!(
            stores.take(monthly(anchor), 1).await.wait,
            Wait::For(7 * DAY)
        );
    }
}

#[tokio::test]
async fn two_alignments_on_one_bucket_admit_one_limit_a_day() {
    let stores = Stores::start().await;
    for zone in [
        "Asia/Kolkata",
        "Australia/Brisbane",
        "Pacific/Fiji",
        "America/Lima",
    ] {
        stores
            .apply(Charge::refill(BucketId(Algorithm::FixedWindow as u128)))
            .await;
        let daily = |zone| limit(Algorithm::FixedWindow, 1, "1d").aligned(alignment(zone, ""));
        let elapsed = stores.now.load(Ordering::Relaxed) - START;
        let (from, mut admitted) = (elapsed.next_multiple_of(DAY), 0);
        for hour in 0..240 {
            stores.set_time(from + hour * HOUR);
            for limit in [daily("UTC"), daily(zone)] {
                admitted += u32::from(stores.take(limit, 1).await.fits());
            }
        }
        assert!((10..=11).contains(&admitted), "{admitted} with {zone}");
    }
}

/// `Stores` insists that the script and Rust give the same outcomes.
#[tokio::test]
async fn both_stores_agree_whatever_alignments_meet_on_a_bucket() {
    let stores = Stores::start().await;
    let (mut elapsed, mut denials) = (0, 0);
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let algorithm = [Algorithm::FixedWindow, Algorithm::SlidingWindow][rng.usize(..2)];
        let plain = limit(algorithm, 10, ["40m", "2h", "1d", "7d"][rng.usize(..4)]);
        for _ in 0..40 {
            let longest = plain.period().micros() / [1, 10][rng.usize(..2)];
            elapsed += rng.u64(..longest);
            stores.set_time(elapsed);
            let take = charge(
                plain.aligned(any_alignment(rng)),
                rng.u64(..8),
                Action::Take,
            );
            let bucket = BucketId(seed.into());
            denials += u32::from(!stores.apply(Charge { bucket, ..take }).await.fits());
        }
    }
    assert!(denials > 100, "{denials}");
}
