from bench.study.record import Record

verify = Record.verify
