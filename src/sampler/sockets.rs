//! What a socket is connected to, by its inode.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use procfs_core::net::{TcpNetEntries, UdpNetEntries, UnixNetEntries};
use procfs_core::{FromRead, FromReadSI};
use rustc_hash::FxHashMap;

use super::accounting::SYSTEM;
use super::syscalls;
use crate::cursor::Cursor;
use crate::text::{Text, os_text};

#[derive(Clone)]
pub struct Socket {
    pub name: Text,
    /// The inode of its other end, if that is on this machine.
    pub peer: Option<u64>,
}

/// All those of the kind that `link`, under `/proc/PID/fd`, leads to. That takes milliseconds.
pub fn like(pid: i32, link: &Path, inode: u64) -> Option<Vec<(u64, Socket)>> {
    let protocol = syscalls::socket_protocol(link)?;
    let table = |name: &str| {
        format!(
            "/proc/{pid}/net/{name}{}",
            if protocol.ends_with("v6") { "6" } else { "" }
        )
    };
    Some(match protocol.get(..3)? {
        "TCP" => {
            // The ends of one connection can be of different families.
            let tables = ["tcp", "tcp6"]
                .map(|name| TcpNetEntries::from_file(format!("/proc/{pid}/net/{name}"), &SYSTEM));
            let entries = tables.into_iter().flatten().flat_map(|table| table.0);
            of_internet(
                "tcp",
                entries.map(|it| (it.inode, [it.local_address, it.remote_address])),
            )
        }
        "UDP" => {
            let entries = UdpNetEntries::from_file(table("udp"), &SYSTEM)
                .ok()?
                .0
                .into_iter();
            of_internet(
                "udp",
                entries.map(|it| (it.inode, [it.local_address, it.remote_address])),
            )
        }
        "UNI" => {
            let (entries, peer) = (
                UnixNetEntries::from_file(format!("/proc/{pid}/net/unix"))
                    .ok()?
                    .0,
                unix_peer(inode),
            );
            let path_of = |inode| {
                entries
                    .iter()
                    .find(|entry| entry.inode == inode)?
                    .path
                    .as_ref()
            };
            let name = match path_of(inode).or_else(|| path_of(peer?)) {
                Some(path) => [b"unix ", os_text(path).bytes()].concat().into(),
                None => format!("unix socket:[{inode}]").into(),
            };
            vec![(inode, Socket { name, peer })]
        }
        _ => vec![(
            inode,
            Socket {
                name: format!("{} socket:[{inode}]", protocol.to_lowercase()).into(),
                peer: None,
            },
        )],
    })
}

/// Each entry is an inode, with its own address and that of the other end.
fn of_internet(
    kind: &str,
    entries: impl Iterator<Item = (u64, [SocketAddr; 2])>,
) -> Vec<(u64, Socket)> {
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let entries = entries.filter(|&(inode, _)| inode != 0);
    let inodes: FxHashMap<_, _> = entries
        .map(|(inode, ends)| (ends.map(plain), inode))
        .collect();
    let describe = |(&[local, remote], &inode): (&[SocketAddr; 2], &u64)| {
        let name = match remote.port() {
            0 => format!("{kind} {local}"),
            _ => format!("{kind} {local} to {remote}"),
        };
        (
            inode,
            Socket {
                name: name.into(),
                peer: inodes.get(&[remote, local]).copied(),
            },
        )
    };
    inodes.iter().map(describe).collect()
}

/// Only `sock_diag(7)` tells, and only of our own network namespace.
fn unix_peer(inode: u64) -> Option<u64> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const UDIAG_SHOW_PEER: u32 = 4;
    const UNIX_DIAG_PEER: u16 = 2;
    /// A `nlmsghdr` and a `unix_diag_msg`, after which come the attributes.
    const HEADERS: usize = 32;
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let kernel = socket::socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        flags,
        SockProtocol::NetlinkSockDiag,
    )
    .ok()?;
    // A `nlmsghdr`, and a `unix_diag_req` for any state and without a cookie.
    let request = [
        &40_u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(nix::libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[nix::libc::AF_UNIX as u8, 0, 0, 0],
        &[0xff; 4],
        &u32::try_from(inode).ok()?.to_ne_bytes(),
        &UDIAG_SHOW_PEER.to_ne_bytes(),
        &[0xff; 8],
    ];
    socket::send(kernel.as_raw_fd(), &request.concat(), MsgFlags::empty()).ok()?;
    let mut reply = [0; 128];
    let length = socket::recv(kernel.as_raw_fd(), &mut reply, MsgFlags::empty()).ok()?;
    let kind_at = |at: usize| {
        reply[..length]
            .get(at..)?
            .first_chunk()
            .copied()
            .map(u16::from_ne_bytes)
    };
    (kind_at(4)? == SOCK_DIAG_BY_FAMILY && kind_at(HEADERS + 2)? == UNIX_DIAG_PEER).then_some(())?;
    Cursor(reply[..length].get(HEADERS + 4..)?)
        .u32()
        .map(u64::from)
        .filter(|&peer| peer != 0)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::fs::MetadataExt;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn find(socket: &impl AsRawFd) -> (u64, Socket) {
        let link = format!("/proc/self/fd/{}", socket.as_raw_fd());
        let inode = std::fs::metadata(&link).unwrap().ino();
        let all = like(std::process::id() as i32, link.as_ref(), inode).unwrap();
        all.into_iter().find(|&(found, _)| found == inode).unwrap()
    }

    #[test]
    fn the_ends_of_a_connection_name_each_other() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (client, server) = (
            TcpStream::connect(address).unwrap(),
            listener.accept().unwrap().0,
        );
        assert_eq!(find(&listener).1.name.to_string(), format!("tcp {address}"));
        assert!(
            find(&client)
                .1
                .name
                .to_string()
                .ends_with(&format!(" to {address}"))
        );
        assert_eq!(find(&client).1.peer, Some(find(&server).0));
        let (one, other) = UnixStream::pair().unwrap();
        assert_eq!(find(&one).1.peer, Some(find(&other).0));
    }
}
