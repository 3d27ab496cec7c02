"""Ray as a deployment target: the files of bundle/targets/ray.py, and the driver that deploys."""

from okazu.bundle.targets.contract import Target
from okazu.bundle.targets.ray import OPTIONS, plan
from okazu.cluster.driver import deploy

TARGET = Target(plan, OPTIONS, deploy=deploy)
