#!/usr/bin/env perl
# A random legal move, as a stdio: bot, in any game that has a mask.
use JSON::PP;
$| = 1;    # Flush each answer.
srand $ENV{MARL_SEED};
while (my $line = <STDIN>) {
    my $mask  = decode_json($line)->{mask};
    my @legal = grep { $mask->[$_] } 0 .. $#$mask;
    print $legal[rand @legal], "\n";
}
