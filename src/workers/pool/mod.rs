//! One pool's loop, on the one server that holds the pool's lease.

mod reconcile;
mod starts;
mod writer;

pub use reconcile::Reconciler;
