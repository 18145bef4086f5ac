//! Reads what perf has recorded, from files or from a pipe that it is still writing to.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, ensure};
use nix::fcntl::{FcntlArg, fcntl};

use super::feed::{Feed, Request};
use crate::ingest::chunk::{Description, Input};
use crate::perf::decoder::{Decoder, Item};
use crate::perf::header::{self, FileHeader, Layout, PIPE_HEADER_SIZE};
use crate::process::provenance::Provenance;

/// Holds the largest record, and stays in a core's own cache.
const BUFFER_BYTES: usize = 192 << 10;

/// The most that a plain user may make a pipe hold, by default.
const PIPE_BYTES: usize = 1 << 20;

/// How long records from a slow pipe wait to be passed on. Their processes should still be alive by then.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// After Ctrl-C, how long perf may stay silent before we stop waiting for its last records, and how long in all.
const PATIENCE: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(20);

/// The same after any other stop, which perf may not have heard of.
const SHORT_DEADLINE: Duration = Duration::from_millis(500);

pub fn read_files(paths: &[PathBuf], feed: &mut Feed) -> anyhow::Result<()> {
    // A mistake in the last name should not show only after the first files have been read.
    for path in paths.iter().filter(|path| !is_pipe(path)) {
        let Some(Recording { size, .. }) = open(path, feed)? else { return Ok(()) };
        feed.progress.total_bytes.fetch_add(size, Ordering::Relaxed);
    }
    for path in paths {
        if !open(path, feed)?.map_or(Ok(false), |recording| recording.read(feed))? {
            break;
        }
    }
    Ok(())
}

pub fn read_stdin(feed: &mut Feed) -> anyhow::Result<()> {
    ensure!(
        !io::stdin().is_terminal(),
        "standard input is a terminal. Pipe perf into it: perf record -o - ... | afdo-live --stdin"
    );
    let file = io::stdin().as_fd().try_clone_to_owned()?.into();
    let recording =
        Recording::start("standard input".into(), file, feed).context("cannot read standard input")?;
    feed.progress
        .total_bytes
        .store(recording.as_ref().map_or(0, |recording| recording.size), Ordering::Relaxed);
    recording.map_or(Ok(()), |recording| recording.read(feed).map(drop))
}

fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|meta| !meta.is_file() && !meta.is_dir())
}

fn open(path: &Path, feed: &mut Feed) -> anyhow::Result<Option<Recording>> {
    // Opening a FIFO would otherwise wait for its writer, deaf to signals.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(|error| {
        match error.kind() {
            io::ErrorKind::PermissionDenied => {
                anyhow!("{error}. perf lets only its own user read a recording: chown it")
            }
            _ => anyhow!("{error}. Give --input a file that `perf record` wrote"),
        }
    });
    let name = path.display().to_string();
    opened
        .and_then(|file| Recording::start(name.clone(), file, feed))
        .with_context(|| format!("cannot read {name}"))
}

/// An open file or pipe, which is read with an ear for requests.
struct Reader {
    file: File,
    is_pipe: bool,
    /// Once a stop has been asked for, its deadline, and when the last bytes came since.
    stopping: Option<(Instant, Instant)>,
    /// The bytes that may still be read before a roll that was asked for.
    before_roll: Option<usize>,
    flushed: Instant,
    stopped: bool,
}

impl Reader {
    /// Reads some bytes; none at the end of the input, or once it is time to stop.
    fn read(&mut self, buffer: &mut [u8], feed: &mut Feed) -> io::Result<usize> {
        loop {
            match feed.request() {
                // What the pipe holds was sent before the request, and belongs in the roll.
                Some(Request::Roll) => self.before_roll = Some(if self.is_pipe { PIPE_BYTES } else { 0 }),
                Some(Request::Stop { interrupted }) if self.is_pipe && self.stopping.is_none() => {
                    self.stopping = Some((
                        Instant::now() + if interrupted { DEADLINE } else { SHORT_DEADLINE },
                        Instant::now(),
                    ));
                }
                Some(Request::Stop { .. }) => self.stopped = true,
                None => {}
            }
            self.stopped |= self
                .stopping
                .is_some_and(|(deadline, fed)| Instant::now() > deadline || fed.elapsed() > PATIENCE);
            if self.stopped {
                return Ok(0);
            }
            if self.is_pipe && self.flushed.elapsed() >= FLUSH_INTERVAL {
                feed.flush_if_idle();
                self.flushed = Instant::now();
            }
            let timeout = if self.before_roll.is_some() { Duration::ZERO } else { FLUSH_INTERVAL };
            let ready = !self.is_pipe || feed.wait([self.file.as_fd()], timeout);
            if self.before_roll.take_if(|left| *left == 0 || !ready).is_some() {
                feed.roll();
            }
            match ready.then(|| self.file.read(buffer)) {
                Some(Ok(length)) => {
                    self.before_roll = self.before_roll.map(|left| left.saturating_sub(length));
                    self.stopping = self.stopping.map(|(deadline, _)| (deadline, Instant::now()));
                    feed.progress.bytes.fetch_add(length as u64, Ordering::Relaxed);
                    return Ok(length);
                }
                Some(Err(error))
                    if !matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
    }
}

/// A recording whose header has been read.
struct Recording {
    name: String,
    reader: Reader,
    decoder: Decoder,
    /// The size of the file, or zero for a pipe.
    size: u64,
    /// Where its header says that the records end.
    end: Option<u64>,
    provenance: Provenance,
}

impl Recording {
    /// Reads the header. Gives `None` if a stop was asked for first.
    fn start(name: String, file: File, feed: &mut Feed) -> anyhow::Result<Option<Self>> {
        let meta = file.metadata()?;
        ensure!(
            !meta.is_dir(),
            "it is a folder. If `perf record --threads` made it, record without that option"
        );
        let is_pipe = !meta.is_file();
        let started = is_pipe.then(SystemTime::now);
        // Fewer, larger transfers. It fails harmlessly on anything but a pipe.
        let _ = fcntl(&file, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32));
        let mut reader = Reader {
            file,
            is_pipe,
            stopping: None,
            before_roll: None,
            flushed: Instant::now(),
            stopped: false,
        };
        let (mut start, mut length) = ([0; PIPE_HEADER_SIZE], 0);
        while length < start.len() {
            match reader.read(&mut start[length..], feed)? {
                0 => break,
                more => length += more,
            }
        }
        if reader.stopped {
            return Ok(None);
        }
        let (modified, mut size) = (meta.modified().ok().filter(|_| !is_pipe), meta.len());
        let provenance = Provenance { started, modified, ..Provenance::default() };
        if Layout::of(&start[..length])? == Layout::Pipe {
            let decoder = Decoder::new(header::Description::default(), length as u64);
            return Ok(Some(Self { name, reader, decoder, size, end: None, provenance }));
        }
        if is_pipe {
            // The build ids come last in a file, and are needed first.
            let (mut copy, mut buffer) = (tempfile::tempfile()?, start.to_vec());
            buffer.resize(BUFFER_BYTES, 0);
            while length > 0 {
                copy.write_all(&buffer[..length]).context("cannot keep a copy of it. Use --input")?;
                length = reader.read(&mut buffer, feed)?;
            }
            // What has come is still read, even after a stop.
            (size, reader.stopped, reader.stopping) = (copy.stream_position()?, false, None);
            (reader.file, reader.is_pipe) = (copy, false);
        }
        let FileHeader { description, data } = FileHeader::parse(size, |range| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            reader.file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
        })?;
        reader.file.seek(SeekFrom::Start(data.start))?;
        Ok(Some(Self {
            name,
            reader,
            decoder: Decoder::new(description, data.start),
            size,
            end: Some(data.end),
            provenance,
        }))
    }

    /// Feeds all records in, and says whether to go on to another recording.
    fn read(mut self, feed: &mut Feed) -> anyhow::Result<bool> {
        let (mut buffer, mut filled) = (vec![0; BUFFER_BYTES], 0);
        let (name, samples_before) = (&self.name, feed.progress.samples.load(Ordering::Relaxed));
        let damage = loop {
            let left = self.end.map_or(u64::MAX, |end| end - self.decoder.position() - filled as u64);
            let room = (BUFFER_BYTES - filled).min(left.try_into().unwrap_or(usize::MAX));
            let length = self
                .reader
                .read(&mut buffer[filled..filled + room], feed)
                .with_context(|| format!("cannot read {name}"))?;
            if length == 0 {
                let is_cut = filled > 0 || self.decoder.is_mid_record() || self.end.is_some() && left > 0;
                break (is_cut && !self.reader.stopped).then(|| anyhow!("it is cut short"));
            }
            filled += length;
            let fed = self.decoder.feed(&buffer[..filled], &mut |item| match item {
                Item::Record(stamp, record) => feed.push(stamp, record),
                Item::Round => feed.end_round(),
                Item::Description(description) => feed.send(describe(description, &self.provenance)),
            });
            match fed {
                Ok(used) => {
                    buffer.copy_within(used..filled, 0);
                    filled -= used;
                }
                Err(damage) => break Some(damage),
            }
        };
        feed.send(Input::End);
        if let Some(damage) = damage {
            let at = self.decoder.position();
            feed.warn(format!("{name} is damaged at byte {at}: {damage}. All before that was counted; record again for the rest"));
        }
        if self.decoder.saw_hardware_trace() {
            feed.warn(format!(
                "{name} holds a hardware trace (Intel PT, Arm SPE or ETM) that perf has not decoded. \
                 Turn it into samples: perf inject --itrace=i100usl64 --strip -i RECORDING -o decoded.data"
            ));
        } else if feed.progress.samples.load(Ordering::Relaxed) == samples_before {
            feed.warn(format!("{name} has no samples. Record a busy program, for longer"));
        }
        Ok(!self.reader.stopped)
    }
}

fn describe(description: &header::Description, provenance: &Provenance) -> Input {
    let (build_ids, last_sample) = (description.build_ids.clone(), description.last_sample);
    let provenance = Provenance { build_ids, last_sample, ..provenance.clone() };
    Input::Description(Description { events: description.events.list().to_vec(), provenance })
}
