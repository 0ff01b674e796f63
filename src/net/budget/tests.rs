use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::advance;

use super::*;

fn is_closed(closed: impl Future) -> bool {
    closed.now_or_never().is_some()
}

#[tokio::test(start_paused = true)]
async fn a_stalled_connection_is_closed_for_a_busy_one_that_holds_more() {
    let budget = Budget::new(1000);
    let [(stalled, stalled_closed), (busy, busy_closed)] = [budget.open(), budget.open()];
    let (idle, idle_closed) = budget.open();
    let _watch = idle.share().holding(10);
    advance(Duration::from_secs(3600)).await;
    let _stalled = stalled.share().holding(400);
    advance(Duration::from_secs(1)).await;
    assert_eq!(busy.share().grow(700), Ok(()));
    assert_eq!(stalled.share().grow(1), Err(OverBudget));
    assert!(is_closed(stalled_closed) && !is_closed(busy_closed) && !is_closed(idle_closed));
}

#[tokio::test(start_paused = true)]
async fn the_heaviest_connection_is_refused_and_closed_only_if_it_goes_on_growing() {
    let budget = Budget::new(1000);
    let (account, closed) = budget.open();
    let mut closed = std::pin::pin!(closed);
    let _held = account.share().holding(1000);
    assert_eq!(account.share().grow(100), Err(OverBudget));
    let _refusals = account.share().holding(125);
    assert!(!is_closed(&mut closed));
    let _more = account.share().holding(1);
    assert!(is_closed(closed));
}

#[tokio::test(start_paused = true)]
async fn no_more_connections_are_closed_than_make_room_and_all_comes_back() {
    let budget = Budget::new(1000);
    let (accounts, closed): (Vec<_>, Vec<_>) = (0..15).map(|_| budget.open()).unzip();
    let mut shares = Vec::new();
    for account in accounts {
        shares.push(account.share().holding(100));
        advance(Duration::from_millis(1)).await;
    }
    let closed: Vec<_> = closed.into_iter().map(is_closed).collect();
    assert_eq!(closed, [[true; 5], [false; 5], [false; 5]].concat());
    drop(shares);
    let ledger = budget.0.lock();
    assert_eq!((ledger.total, ledger.unused.len()), (0, 15));
}
