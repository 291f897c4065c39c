//! A rendezvous port for each job.
//!
//! A trainer binds its port long after it is chosen, and the supervisor cannot hold the port itself meanwhile. So
//! supervisors agree through an abstract socket named after the port, which the kernel frees when its owner ends.

use std::{
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use crate::domain::ids::AttemptId;

/// Below the ports that the kernel gives to outgoing connections, and below torchrun's default of 29500.
const PORTS: Range<u16> = 20000..29500;

pub struct Reservation {
    pub number: u16,
    _name: UnixDatagram,
}

impl Reservation {
    pub fn take(attempt: AttemptId) -> Option<Self> {
        let first = (attempt.0.as_u128() % PORTS.len() as u128) as usize;
        PORTS.cycle().skip(first).take(PORTS.len()).find_map(|number| {
            let name = SocketAddr::from_abstract_name(format!("taod-port-{number}")).ok()?;
            let name = UnixDatagram::bind_addr(&name).ok()?;
            // A listener on every address would clash with this too.
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok().map(|_| Self { number, _name: name })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_port_is_not_given_again() {
        let attempt = AttemptId::random();
        let first = Reservation::take(attempt).unwrap();
        assert_ne!(Reservation::take(attempt).unwrap().number, first.number);
    }
}
