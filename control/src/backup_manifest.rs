//! A base backup's manifest, as `pg_verifybackup` reads it.

use std::io::{self, Read, Write};

use flint_pg::Lsn;
use flint_proto::base_backup::Checksum;
use sha2::digest::DynDigest;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

/// The manifest is sent after the files, so it waits in memory. This holds about a million files
/// with the longest checksums.
const COMPRESSED_BYTES_MAX: usize = 80 << 20;

/// The checksum of one file, as far as it has been read.
pub enum FileSum {
    None,
    Crc32c(u32),
    Sha(Box<dyn DynDigest + Send>),
}

impl FileSum {
    pub fn new(kind: Checksum) -> FileSum {
        match kind {
            Checksum::None => FileSum::None,
            Checksum::Crc32c => FileSum::Crc32c(0),
            Checksum::Sha224 => FileSum::Sha(Box::new(Sha224::new())),
            Checksum::Sha256 => FileSum::Sha(Box::new(Sha256::new())),
            Checksum::Sha384 => FileSum::Sha(Box::new(Sha384::new())),
            Checksum::Sha512 => FileSum::Sha(Box::new(Sha512::new())),
        }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        match self {
            FileSum::None => {}
            FileSum::Crc32c(sum) => *sum = crc32c::crc32c_append(*sum, bytes),
            FileSum::Sha(digest) => digest.update(bytes),
        }
    }

    fn finish(self) -> Option<String> {
        match self {
            FileSum::None => None,
            // Postgres writes it in the machine's byte order.
            FileSum::Crc32c(sum) => Some(hex::encode(sum.to_ne_bytes())),
            FileSum::Sha(digest) => Some(hex::encode(digest.finalize())),
        }
    }
}

pub struct Manifest {
    pub checksum: Checksum,
    encodes_paths: bool,
    text: zstd::Encoder<'static, Vec<u8>>,
    digest: Sha256,
    is_empty: bool,
}

impl Manifest {
    pub fn new(system_id: u64, checksum: Checksum, encodes_paths: bool) -> io::Result<Manifest> {
        let (text, digest) = (zstd::Encoder::new(Vec::new(), 1)?, Sha256::new());
        let mut manifest = Manifest { checksum, encodes_paths, text, digest, is_empty: true };
        manifest.append(&format!(
            "{{ \"PostgreSQL-Backup-Manifest-Version\": 2,\n\
             \"System-Identifier\": {system_id},\n\"Files\": ["
        ))?;
        Ok(manifest)
    }

    fn append(&mut self, text: &str) -> io::Result<()> {
        if self.text.get_ref().len() > COMPRESSED_BYTES_MAX {
            let limit = COMPRESSED_BYTES_MAX >> 20;
            let text = format!("the manifest is over its limit of {limit} MB; use --no-manifest");
            return Err(io::Error::other(text));
        }
        Digest::update(&mut self.digest, text);
        self.text.write_all(text.as_bytes())
    }

    /// `modified` is in seconds since 1970.
    pub fn add(&mut self, path: &str, size: u64, modified: u64, sum: FileSum) -> io::Result<()> {
        let comma = if std::mem::take(&mut self.is_empty) { "" } else { "," };
        let path = match self.encodes_paths {
            true => format!(r#""Encoded-Path": "{}""#, hex::encode(path)),
            false => format!(r#""Path": {}"#, serde_json::Value::from(path)),
        };
        let time = chrono::DateTime::from_timestamp(modified as i64, 0).unwrap_or_default();
        let sum = sum.finish().map_or(String::new(), |sum| {
            format!(r#", "Checksum-Algorithm": "{}", "Checksum": "{sum}""#, self.checksum)
        });
        let time = time.naive_utc();
        self.append(&format!(
            "{comma}\n{{ {path}, \"Size\": {size}, \"Last-Modified\": \"{time} GMT\"{sum} }}"
        ))
    }

    /// Returns the text, for a backup that needs the WAL from `start` to `end`.
    pub fn finish(mut self, start: Lsn, end: Lsn) -> io::Result<impl Read + Send> {
        self.append(&format!(
            "\n],\n\"WAL-Ranges\": [\n\
             {{ \"Timeline\": 1, \"Start-LSN\": \"{start}\", \"End-LSN\": \"{end}\" }}\n],\n"
        ))?;
        let sum = hex::encode(Digest::finalize(self.digest));
        writeln!(self.text, "\"Manifest-Checksum\": \"{sum}\"}}")?;
        zstd::Decoder::with_buffer(io::Cursor::new(self.text.finish()?))
    }
}
